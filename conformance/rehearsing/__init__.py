"""`hook-conformance rehearse`: experiments on a whole job, which is stopped, restarted and repeated.

A *feed* is the work from a first forward pass to its backward pass, and an *update* is an optimizer's step. A
*position* in a run is a number of feeds. A *kill* is a copy of the job's files as a kill at some moment would have left
them. A restart on those files is *mended* if it is given back all that it is known to have lost, so that further losses
show.

`rehearsal` gives the order of the experiments, `job` runs inside the job's processes, and `judging` compares the runs.
"""
