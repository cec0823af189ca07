"""Finds state that no checkpoint holds, by its effect: other results from equal weights, batches and random states."""

import math
from collections.abc import Iterator
from statistics import median

from conformance.rehearsing import catalogue
from conformance.rehearsing.catalogue import Finding
from conformance.rehearsing.history import Run
from conformance.rehearsing.judging.state import differing
from conformance.rehearsing.judging.trial import Pair, RestartTrial, some_of
from conformance.rehearsing.messages import State, TensorRole

_MOST_SUSPECTS = 3


def judge_hidden_state(trial: RestartTrial) -> Iterator[Finding]:
    """Judge whether equal causes have equal effects after a restart, in the mended one first."""
    if trial.expected is None:
        return
    for run in filter(None, (trial.mended, trial.restart)):
        findings = list(_Walk(trial, run).findings())
        yield from findings
        if any(finding.text for finding in findings):
            return


class _Walk:
    """Goes through a restart feed by feed, and knows at each whether all that can be seen is as it should be."""

    def __init__(self, trial: RestartTrial, run: Run) -> None:
        self._trial = trial
        self._run = run
        self._tolerance = 1e-5 if trial.is_repeatable else 2e-3
        losses = [abs(feed.fed.loss) for feed in trial.reference.feeds if feed.fed and math.isfinite(feed.fed.loss)]
        self._typical_loss = median(losses or [0.0])
        self._is_alike = False
        self._had_same_batch = False
        self._described: Pair | None = None
        """The latest pair with states, since which all has been alike."""

    def findings(self) -> Iterator[Finding]:
        """Compare each feed's loss and each update whose causes were alike, up to the first that differs."""
        pairs = list(self._trial.pairs(self._run))
        is_window_alike = not self._trial.is_inside_window
        for pair, following in zip(pairs, [*pairs[1:], None], strict=False):
            yield from self._at_opening(pair)
            self._is_alike &= self._has_same_inputs(pair)
            if self._is_alike:
                text = self._other_loss(pair)
                yield Finding(catalogue.HIDDEN_STATE, text and text + self._suspects(pair))
                if text:
                    return
            is_window_alike &= self._is_alike
            if following is None or following.expected.updates > pair.expected.updates:
                if is_window_alike and (text := self._other_update(pair)):
                    yield Finding(catalogue.HIDDEN_STATE, text + self._suspects(pair))
                    return
                self._is_alike &= is_window_alike and self._has_same_update(pair)
                is_window_alike = True

    def _at_opening(self, pair: Pair) -> Iterator[Finding]:
        """Work out whether the state is alike as a feed opens, and yield what has drifted since it last was."""
        expected = pair.expected.state
        seen = pair.seen.state
        if expected is None or seen is None:
            has_same_weights = pair.expected.opening.weights == pair.seen.opening.weights
            self._is_alike = pair.seen.was_restored or (self._is_alike and has_same_weights)
            return
        names = differing(self._trial, expected, seen)
        if self._is_alike and self._described is not None and not self._trial.other_generators(pair):
            apart = [name for name in names if name in seen.values and self._is_apart(name, expected, seen)]
            if apart:
                text = f"{some_of(apart)} moved otherwise by update {pair.expected.updates}, from equal values."
                yield Finding(catalogue.HIDDEN_STATE, text + self._suspects(pair, about=apart[0]))
            yield from self._caches(self._described, expected, seen)
        self._is_alike = pair.seen.was_restored or (not names and expected.scalers == seen.scalers)
        self._described = pair

    def _is_apart(self, name: str, expected: State, seen: State) -> bool:
        tolerance = 1e-7 if self._trial.is_repeatable else self._tolerance
        return not math.isclose(expected.values[name].norm, seen.values[name].norm, rel_tol=tolerance)

    def _caches(self, earlier: Pair, expected: State, seen: State) -> Iterator[Finding]:
        """Yield the buffers outside `state_dict` that training keeps changing, and does not fill anew."""
        if earlier.position != self._trial.start or earlier.expected.state is None:
            return
        before = earlier.expected.state.values
        names = [
            name
            for name, value in expected.values.items()
            if value.role is TensorRole.CACHE and name in before and name in seen.values
            if before[name].digest != value.digest and self._is_apart(name, expected, seen)
        ]
        if names:
            text = f"{some_of(names, 'tensors')} did not come back: it is a buffer with `persistent=False`."
            yield Finding(catalogue.BUFFERS, text, cause="not persistent")

    def _has_same_inputs(self, pair: Pair) -> bool:
        """Return whether a feed has the expected batch, flags and random state."""
        expected = pair.expected.fed
        seen = pair.seen.fed
        assert expected is not None
        assert seen is not None
        if expected.batch is None or seen.batch is None:
            # Such a feed goes on with the batch of the one before it, as a GAN's second does.
            has_same_batch = expected.batch is seen.batch and self._had_same_batch
        elif seen.batch.replaced_by is not None:
            has_same_batch = expected.batch.digest == seen.batch.replaced_by
        else:
            has_same_batch = (expected.batch.rows, expected.batch.labels) == (seen.batch.rows, seen.batch.labels)
            has_same_batch &= expected.batch.digest == seen.batch.digest
        # If the program changes a batch that was fetched ahead, the one that it trains on is that of the feed before.
        has_same_inputs = expected.inputs == seen.inputs or (
            self._had_same_batch and bool(seen.batch and seen.batch.loader)
        )
        self._had_same_batch = has_same_batch
        has_same_batch &= has_same_inputs or seen.batch is None
        has_same_flags = not (
            expected.in_eval_mode & seen.in_training_mode
            or expected.in_training_mode & seen.in_eval_mode
            or expected.learning & seen.frozen
            or expected.frozen & seen.learning
        )
        has_same_batch &= expected.other_batches == seen.other_batches
        return has_same_batch and has_same_flags and self._has_same_random_state(pair)

    def _has_same_random_state(self, pair: Pair) -> bool:
        trial = self._trial
        if not trial.other_generators(pair):
            return True
        # It is put back at the opening. That is in time if nothing had been drawn since the save.
        is_first_mended = self._run is trial.mended and pair.position == trial.start
        return is_first_mended and trial.saved is not None and trial.saved.random == pair.expected.random

    def _other_loss(self, pair: Pair) -> str:
        assert pair.expected.fed is not None
        assert pair.seen.fed is not None
        expected = pair.expected.fed.loss
        seen = pair.seen.fed.loss
        margin = self._tolerance * max(self._typical_loss, 0.01)
        if repr(expected) == repr(seen) or math.isclose(expected, seen, rel_tol=self._tolerance, abs_tol=margin):
            return ""
        return (
            f"The loss of update {pair.expected.updates} is {seen:.6g}, and not {expected:.6g}, from equal weights and "
            f"an equal batch, at {pair.seen.fed.place}."
        )

    def _has_same_update(self, pair: Pair) -> bool:
        expected = self._trial.reference.updates[pair.expected.updates :][:1]
        seen = self._run.traces[self._trial.rank].updates[pair.seen.updates :][:1]
        return [update.weights for update in expected] == [update.weights for update in seen]

    def _other_update(self, pair: Pair) -> str:
        """Return how the next update differs although its losses were equal, or nothing."""
        expected_updates = self._trial.reference.updates[pair.expected.updates :]
        seen_updates = self._run.traces[self._trial.rank].updates[pair.seen.updates :]
        if not (expected_updates and seen_updates) or expected_updates[0].optimizer != seen_updates[0].optimizer:
            return ""
        expected = expected_updates[0]
        seen = seen_updates[0]
        number = pair.expected.updates
        is_alone = len(self._run.traces) == 1  # Another rank's batch may differ.
        is_finite = math.isfinite(expected.gradient_norm)
        if (
            is_alone
            and is_finite
            and not math.isclose(expected.gradient_norm, seen.gradient_norm, rel_tol=100 * self._tolerance)
        ):
            norms = f"a norm of {seen.gradient_norm:.6g}, and not {expected.gradient_norm:.6g}"
            return f"The gradients of update {number} have {norms}, from an equal loss, at {seen.place}."
        has_same_causes = expected.gradients == seen.gradients and expected.settings == seen.settings
        if has_same_causes and expected.weights != seen.weights and self._trial.is_repeatable and expected.settings:
            return f"Update {number} gives other weights from equal weights, gradients and rates, at {seen.place}."
        return ""

    def _suspects(self, pair: Pair, about: str = "") -> str:
        """Return a sentence on the variables that differ at the restart, and still do here."""
        trial = self._trial
        first = self._run.traces[trial.rank].feeds[0].state
        if trial.expected is None or first is None:
            return ""
        now = (pair.expected.state or trial.expected, pair.seen.state or first)
        names = _other_variables(*now) or _other_variables(trial.expected, first)
        initial = trial.reference.feeds[0].state or State()
        owner = about.split(".")[0]

        def likelihood(name: str) -> tuple[bool, ...]:
            has_started_over = name in initial.values and initial.values[name] == first.values.get(name)
            return bool(owner) and name.startswith(owner), "." in name, has_started_over, not name.startswith("len(")

        expected, seen = now if _other_variables(*now) else (trial.expected, first)
        words = []
        for name in sorted(names, key=likelihood, reverse=True)[:_MOST_SUSPECTS]:
            found = seen.values[name].text
            wanted = expected.values[name].text
            words.append(f"`{name}` ({found}, not {wanted})" if found and wanted else f"`{name}`")
        return f" These differ: {', '.join(words)}." if words else ""


def _other_variables(expected: State, seen: State) -> list[str]:
    return [
        name
        for name, value in expected.values.items()
        if value.role in (TensorRole.VARIABLE, TensorRole.CACHE) and seen.values.get(name, value).digest != value.digest
    ]
