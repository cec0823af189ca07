"""`DataFetcher`, on its own and inside the trainer."""

import pytest

from reference_trainer import CombinedLoader, DataFetcher, MisconfigurationException
from tests.programs import Regression, trainer
from tests.trainer.helpers import Recorder, Sized, Unsized, callback, number_of


def fetcher_of(loader, prefetch=0):
    fetcher = DataFetcher(prefetch_batches=prefetch)
    fetcher.setup(loader)
    return fetcher


@pytest.mark.parametrize("prefetch", range(5))
@pytest.mark.parametrize("kind", [Sized, Unsized])
@pytest.mark.parametrize("combined", [False, True])
def test_fetched_and_done_over_three_batches(prefetch, kind, combined):
    loaders = [kind(3), kind(3)] if combined else kind(3)
    fetcher = fetcher_of(CombinedLoader(loaders) if combined else loaders, prefetch)
    assert (fetcher.prefetch_batches, fetcher.loaders) == (prefetch, loaders)
    knows_the_end = kind is Sized or prefetch > 0
    for _ in range(2):
        seen = [(number_of(batch[1] if combined else batch), fetcher.fetched, fetcher.done) for batch in fetcher]
        assert seen == [(i, min(3, i + 1 + prefetch), i == 2 and knows_the_end) for i in range(3)]
        assert fetcher.done


@pytest.mark.parametrize("prefetch", [0, 1, 3])
@pytest.mark.parametrize("kind", [Sized, Unsized])
def test_an_empty_loader(prefetch, kind):
    fetcher = fetcher_of(kind(0), prefetch)
    assert not fetcher.done
    assert list(fetcher) == []
    assert fetcher.done


def test_loader_iters_exists_only_once_iteration_starts():
    fetcher = fetcher_of(CombinedLoader([Sized(1), Sized(1)]))
    with pytest.raises(MisconfigurationException, match="loader_iters"):
        _ = fetcher.loader_iters
    assert len(iter(fetcher).loader_iters) == 2


def test_misuse_is_explained():
    with pytest.raises(MisconfigurationException, match="prefetch_batches"):
        DataFetcher(-1)
    with pytest.raises(MisconfigurationException, match="setup"):
        iter(DataFetcher())
    with pytest.raises(MisconfigurationException, match="not been started"):
        next(fetcher_of(Sized(1)))


@pytest.mark.parametrize(
    ("kind", "asked", "lookahead"), [(Sized, None, 0), (Unsized, None, 1), (Sized, 2, 2), (Unsized, 0, 0)]
)
def test_the_trainers_lookahead(kind, asked, lookahead):
    loader, seen = kind(5), []

    def note(self, trainer, *args):
        seen.append((trainer.data_fetcher.prefetch_batches, trainer.data_fetcher.fetched, loader.pulled))

    trainer(prefetch_batches=asked, val_check_interval=2, callbacks=callback(on_train_batch_start=note)).fit(
        Regression(), loader, Sized(1)
    )
    assert seen == [(lookahead, pulled := min(5, i + 1 + lookahead), pulled) for i in range(5)]


@pytest.mark.parametrize("kind", [Sized, Unsized])
@pytest.mark.parametrize("prefetch", [None, 3])
@pytest.mark.parametrize(
    ("flags", "pulled"),
    [({"limit_train_batches": 2}, 2), ({"max_steps": 2}, 2), ({"max_steps": 2, "accumulate_grad_batches": 2}, 4)],
    ids=str,
)
def test_nothing_is_pulled_past_a_known_limit(kind, prefetch, flags, pulled):
    train, val = kind(9), kind(9)
    fitted = trainer(prefetch_batches=prefetch, limit_val_batches=3, **flags)
    fitted.fit(Regression(), train)
    fitted.validate(dataloaders=val, verbose=False)
    assert (train.pulled, train.passes, val.pulled, val.passes) == (pulled, 1, 3, 1)


def test_a_stream_loses_no_batch_between_epochs():
    model = Recorder()
    trainer(max_epochs=3, limit_train_batches=2).fit(model, iter(Unsized(9)))
    assert [number for _, number in model.trained] == [0, 1, 2, 3, 4, 5]
