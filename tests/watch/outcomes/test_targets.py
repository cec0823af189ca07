"""Targets, masks and the terms of a loss."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from tests.watch.outcomes.helpers import Programs, X, Y, adam, classifier, train

programs = Programs()
TARGETS, MASKS, TERMS = "outcome/targets", "outcome/masks", "outcome/loss_terms"
_generator = torch.Generator().manual_seed(0)
FULL = torch.randint(1, 30, (64, 13), generator=_generator)
PADS = torch.arange(13) >= torch.randint(4, 13, (64, 1), generator=_generator)
PADDED = FULL.masked_fill(PADS, 0)
CAUSAL = torch.ones(12, 12).tril().bool()


def by_hand(x, visible):
    return (x @ x.mT / 8).masked_fill(~visible, -1e9).softmax(-1) @ x


def fused(x, visible):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3, attn_mask=visible.expand(len(x), 12, 12)[:, None])[:, 0]


class Reader(nn.Module):
    """`attend` is given the embedded tokens, and which of them are no padding."""

    def __init__(self, attend=lambda x, real: x):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.places, self.head = nn.Embedding(30, 8), nn.Embedding(12, 8), nn.Linear(8, 30)
        self.attend = attend

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(12).expand_as(tokens))
        return self.head(x + self.attend(x, (tokens != 0)[:, None]))


def flat(ignored=-100, **options):
    return lambda scores, y: F.cross_entropy(scores.flatten(0, 1), y.flatten(), ignore_index=ignored, **options)


def fit(model, inputs, targets, loss):
    train(model, loader=DataLoader(TensorDataset(inputs, targets), 8), loss=loss, epochs=1)


def predict_next(tokens, loss, *attend):
    fit(Reader(*attend), tokens[:, :-1], tokens[:, 1:], loss)


def classify(attend, tokens=PADDED[:, :12]):
    fit(Reader(attend), tokens, FULL[:, 0], lambda scores, y: F.cross_entropy(scores.mean(1), y))


@programs.notes(TARGETS, "look like padding, in runs of 0", "count in the loss")
def padding_that_counts():
    predict_next(PADDED, flat())


@programs.notes(TARGETS, "look like padding")
def padding_at_the_start_that_counts_with_classes_on_the_second_axis():
    predict_next(PADDED.flip(1), lambda scores, y: F.cross_entropy(scores.mT, y))


@programs.sound
def blanks_at_the_same_places_of_each_sample():
    fit(Reader(), FULL[:, :12], FULL[:, :12] * (torch.arange(12) >= 8), flat())


@programs.notes(TARGETS, "where the input is padded")
def tags_that_are_padded_with_a_real_one():
    fit(Reader(), PADDED[:, :12], PADDED[:, :12] % 3, flat())


@programs.sound
def tags_whose_padding_is_ignored():
    fit(Reader(), PADDED[:, :12], (PADDED % 3).masked_fill(PADS, -100)[:, :12], flat())


@programs.sound
def padding_that_is_ignored():
    predict_next(PADDED, flat(0))


@programs.sound
def padding_that_is_masked_afterwards():
    predict_next(PADDED, lambda scores, y: (flat(reduction="none")(scores, y) * (y != 0).flatten()).mean())


@programs.sound
def padding_with_a_weight_of_0():
    predict_next(PADDED, flat(weight=(torch.arange(30) > 0).float()))


@programs.sound
def stages_that_always_end_on_the_same_one():
    fit(Reader(), FULL[:, :12], (FULL[:, :12] % 6).sort().values.clamp(max=4), flat())


@programs.fails(TARGETS, "all targets were ignored", also={"outcome/parameters_learn": "fail"})
def no_target_left():
    fit(Reader(), FULL[:, :12], torch.full((64, 12), -100), flat(reduction="sum"))


@programs.sound
def one_target_in_each_sequence():
    fit(Reader(), FULL[:, :12], FULL[:, 1:].masked_fill(torch.arange(12) < 11, -100), flat())


@programs.notes(TARGETS, "only 1 of the model's 4 classes")
def constant_targets():
    train(loss=lambda scores, y: F.cross_entropy(scores, y // 4))


@programs.sound
def a_rare_class():
    train(loss=lambda scores, y: F.cross_entropy(scores, y.clamp(max=2)))


@programs.sound
def contrastive_scores_with_the_right_one_first():
    train(loss=lambda scores, y: F.cross_entropy(torch.cat([scores[:, :1], scores[:, 1:]], 1), y * 0))


@programs.notes("outcome/loss_falls", "guessing among 2 classes")
def binary_labels_that_were_shuffled_apart():
    def loss(scores, _):
        return F.binary_cross_entropy_with_logits(scores[:, 0], torch.randint(2, (16,)).float())

    train(loss=loss, epochs=8)


@programs.sound
def a_binary_classifier():
    train(loss=lambda scores, y: F.binary_cross_entropy(scores[:, 0].sigmoid(), (y > 1).float()), epochs=8)


@programs.notes(MASKS, "attention sees the padding, which is")
def torchs_attention_without_the_mask():
    layer = nn.MultiheadAttention(8, 2, batch_first=True).requires_grad_(False)
    classify(lambda x, real: layer(x, x, x)[0])


@programs.sound
def torchs_attention_with_the_mask():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).requires_grad_(False)
    classify(lambda x, real: layer(x, src_key_padding_mask=~real[:, 0]))


@programs.notes(MASKS, "attention sees the padding, which is")
def a_mask_over_the_queries():
    classify(lambda x, real: by_hand(x, real.mT))


@programs.sound
def no_mask_and_no_padding():
    classify(lambda x, real: fused(x, real), FULL[:, :12])


@programs.sound
def padding_at_the_start_that_is_masked():
    classify(by_hand, PADDED[:, :12].flip(1))


@programs.fails(MASKS, "its mask is inverted")
def an_inverted_mask():
    classify(lambda x, real: by_hand(x, ~real))


@programs.fails(MASKS, "its mask is inverted")
def an_inverted_mask_in_fused_attention():
    classify(lambda x, real: fused(x, ~real))


@programs.notes(MASKS, "hides every token")
def a_mask_that_hides_everything():
    classify(lambda x, real: fused(x, ~real), FULL[:, :12])


@programs.fails("outcome/finite")
def attention_whose_weights_turn_to_nan():
    factors = iter([1.0])
    classify(lambda x, real: by_hand(x * next(factors, torch.nan), real))


@programs.sound
def padding_behind_a_causal_mask():
    predict_next(
        PADDED, flat(0), lambda x, real: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)[:, 0]
    )


@programs.sound
def a_causal_mask_by_hand():
    predict_next(PADDED, flat(0), lambda x, real: by_hand(x, CAUSAL))


@programs.notes(MASKS, "can see that token")
def a_causal_mask_the_wrong_way_round():
    predict_next(FULL, flat(), lambda x, real: by_hand(x, CAUSAL.T))


@programs.sound
def an_encoder_beside_a_decoder():
    predict_next(FULL, flat(), lambda x, real: by_hand(x, CAUSAL) + fused(x[:1].expand_as(x), real))


def with_term(term):
    model = classifier()
    train(model, loss=lambda scores, y: (F.cross_entropy(scores, y) + term(scores, model)) / 2)


@programs.notes(TERMS, "a term without a graph")
def a_penalty_on_copies_of_the_weights():
    with_term(lambda _, model: 0.01 * sum(weights.data.square().sum() for weights in model.parameters()))


@programs.notes(TERMS, "a term without a graph")
def a_term_that_went_through_a_number():
    with_term(lambda scores, _: 0.1 * scores.abs().mean() + F.mse_loss(scores, X[:16, :4]).item())


@programs.sound
def a_sum_that_starts_from_0():
    with_term(lambda scores, model: sum([0.1 * F.mse_loss(scores, X[:16, :4]), -0.01 * scores.square().mean()]))


@programs.sound
def a_constant_in_the_loss():
    with_term(lambda *_: 0.92)


@programs.notes(TERMS, "the weight of the term MseLoss was 0")
def a_weight_that_rounds_to_0():
    with_term(lambda scores, _: 1 // 2 * F.mse_loss(scores, X[:16, :4]))


@programs.sound
def a_weight_that_rises_from_0():
    steps = iter(range(100))
    with_term(lambda scores, _: next(steps) // 16 * F.mse_loss(scores, X[:16, :4]))


@programs.notes(TERMS, "only sample 0 of the batch's 16")
def a_loop_over_samples_that_returns_at_once():
    train(loss=lambda scores, y: next(map(F.cross_entropy, scores, y)))


@programs.notes(TERMS, "only sample 15 of the batch's 16")
def the_last_samples_loss_alone():
    train(loss=lambda scores, y: F.cross_entropy(scores, y, reduction="none")[-1])


@programs.sound
def a_loop_over_all_samples():
    train(loss=lambda scores, y: sum(map(F.cross_entropy, scores, y)))


@programs.sound
def the_hardest_sample_alone():
    def loss(scores, y):
        losses = F.cross_entropy(scores, y, reduction="none")
        return losses[int(losses.argmax())]

    train(loss=loss, epochs=1)


@programs.sound
def the_last_position_of_sequences_as_long_as_the_batch():
    train(loss=lambda scores, y: F.cross_entropy(scores.expand(16, 16, 4).cumsum(0)[-1] / 16, y))


@programs.fails(TERMS, "already been reduced")
def a_mask_on_the_mean():
    train(loss=lambda scores, y: (F.cross_entropy(scores, y) * (y > 0)).mean(), epochs=1)


@programs.notes(TERMS, "weighs all samples alike")
def a_focal_factor_on_the_mean():
    train(loss=lambda scores, y: (1 - (-(loss := F.cross_entropy(scores, y))).exp()) ** 2 * loss, epochs=1)


@programs.sound
def a_focal_loss():
    def focal(scores, y):
        losses = F.cross_entropy(scores, y, reduction="none")
        return ((1 - (-losses).exp()) ** 2 * losses).mean()

    train(loss=focal, epochs=1)


@programs.sound
def learned_weights_for_tasks():
    model = classifier()
    model.weights = nn.Parameter(torch.ones(2))
    train(
        model, adam(model), loader=[(X, Y)], loss=lambda s, y: (F.cross_entropy(s, y) * model.weights.softmax(0)).sum()
    )


@programs.notes(TARGETS, "look like padding")
def padding_that_counts_after_an_ignored_prompt():
    labels = F.pad(PADDED[:, 1:12], (0, 1), value=-100).masked_fill(torch.arange(12) < 2, -100)
    fit(Reader(), PADDED[:, :12], labels, flat())


@programs.sound
def a_prefix_that_is_seen_whole():
    predict_next(FULL, flat(), lambda x, real: by_hand(x, CAUSAL | (torch.arange(12) < 5)))


@programs.sound
def a_class_so_rare_that_no_look_finds_it():
    train(loader=DataLoader(TensorDataset(X, (torch.arange(384) == 200).long()), 16))


@programs.notes(TARGETS, "only 1 of the model's 2 classes")
def constant_binary_targets():
    train(loss=lambda scores, y: F.binary_cross_entropy_with_logits(scores, F.one_hot(y, 4) // 255 * 1.0))


@programs.sound
def pairs_whose_first_is_always_the_better():
    train(loss=lambda s, y: F.binary_cross_entropy_with_logits(s[:, 0] - s[:, 1], torch.ones(16)))


@programs.notes(TERMS, "a term without a graph")
def a_term_that_was_wrapped_anew():
    with_term(lambda scores, _: 0.1 * torch.tensor(scores.abs().mean().item(), requires_grad=True))


@programs.sound
def a_sum_that_starts_from_a_tensor():
    with_term(lambda *_: torch.tensor(0.0, requires_grad=True))


@pytest.mark.parametrize("name", programs)
def test_just_what_is_amiss_is_found(name):
    programs.judge(name)
