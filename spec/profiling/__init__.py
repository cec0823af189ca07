"""The profiler's core, without torch: `Recorder` times spans, and `Profile` shows, compares and saves the figures."""
