"""Mistakes between the models of a GAN or an actor and its critic, and the sound forms beside them."""

import copy

import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from tests.watch.helpers import watched
from tests.watch.outcomes.helpers import HELD_OUT, TRAINED, Programs, X, Y, adam, classifier, findings, nothing, train

programs = Programs()
ONCE = "effects/gradients_applied_once"


class Game:
    def __init__(self):
        torch.manual_seed(0)
        self.generator = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 12))
        self.critic = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 1))
        self.of_generator = adam(self.generator, 1e-3)
        self.of_critic = adam(self.critic, 1e-3)

    def fake(self):
        return self.generator(torch.randn(16, 3))

    def train_critic(self, penalty=lambda _: 0):
        self.of_critic.zero_grad()
        fake = self.fake()
        (self.critic(fake).mean() - self.critic(X[:16]).mean() + penalty(fake)).backward()
        self.of_critic.step()

    def train_generator(self, *, clears_first=True, before_step=nothing):
        if clears_first:
            self.of_generator.zero_grad()
        (-self.critic(self.fake()).mean()).backward()
        before_step()
        self.of_generator.step()
        self.of_generator.zero_grad()

    def play(self, penalty=lambda _: 0, **options):
        for turn in range(60):
            self.train_critic(penalty)
            if turn % 3 == 0:
                self.train_generator(**options)

    def penalty(self, fake, *, create_graph):
        point = fake.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(point).sum(), point, create_graph=create_graph)
        return 10 * (slope.norm(dim=1) - 1).square().mean()


@programs.sound
def a_critic_with_a_penalty():
    game = Game()
    game.play(lambda fake: game.penalty(fake, create_graph=True))


@programs.notes("outcome/loss_terms", "a term without a graph", "create_graph")
def a_penalty_without_a_graph():
    game = Game()
    game.play(lambda fake: game.penalty(fake, create_graph=False))


@programs.sound
def a_critic_whose_loss_has_a_constant():
    Game().play(lambda _: 0.5)


@programs.notes(ONCE, "that another optimizer's loss had left")
def a_generator_that_keeps_the_critics_gradients():
    Game().play(clears_first=False)


@programs.sound
def one_loss_for_two_optimizers_of_which_one_steps_less_often():
    model = classifier()
    slow, fast = adam(model[0]), adam(model[2])
    for step in range(48):
        F.cross_entropy(model(X), Y).backward()
        for optimizer in (slow, fast) if step % 3 == 2 else (fast,):
            optimizer.step()
            optimizer.zero_grad()


@programs.notes("outcome/clipping", "this clips other parameters")
def clipping_the_critic_for_the_generators_step():
    game = Game()
    game.play(before_step=lambda: nn.utils.clip_grad_norm_(game.critic.parameters(), 1.0))


@programs.sound
def clipping_only_the_generator():
    game = Game()
    game.play(before_step=lambda: nn.utils.clip_grad_norm_(game.generator.parameters(), 1.0))


def test_a_generator_that_is_cut_off_is_stuck_though_it_runs_after_the_first_backward_pass():
    def program():
        game = Game()
        for _ in range(24):
            game.of_critic.zero_grad()
            F.softplus(-game.critic(X[:16])).mean().backward()
            fake = game.fake().detach()
            F.softplus(game.critic(fake)).mean().backward()
            game.of_critic.step()
            F.softplus(-game.critic(fake)).mean().backward()
            game.of_generator.step()

    found, said = findings(program)
    assert found["outcome/parameters_learn"] == "note"
    assert "no parameter of Adam got a gradient" in said
    assert sum(part.stuck for part in watched(program).report.training.parts) == 4 * 16 + 17 * 12


@programs.notes("effects/parameters_optimized")
def an_input_that_is_optimized_through_a_net():
    model = classifier()
    guess = torch.zeros(8, 12, requires_grad=True)
    optimizer = torch.optim.Adam([guess], 0.1)
    for _ in range(24):
        optimizer.zero_grad()
        F.cross_entropy(model(guess), Y[:8]).backward()
        optimizer.step()


@programs.notes("state/trained_weights", "the weights that training began with")
def clients_whose_weights_never_reach_the_server():
    server = classifier()
    for _ in range(3):
        client = copy.deepcopy(server)
        optimizer = adam(client)
        for inputs, targets in DataLoader(TRAINED, 16):
            optimizer.zero_grad()
            F.cross_entropy(client(inputs), targets).backward()
            optimizer.step()
        del client, optimizer
    server.eval()
    for inputs, _ in DataLoader(HELD_OUT, 32):
        server(inputs)


class Adapting(pytorch_lightning.LightningModule):
    def __init__(self, validate):
        super().__init__()
        self.net = classifier(nn.BatchNorm1d(24))
        self.validate = validate

    def configure_optimizers(self):
        return adam(self)

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.validate(self.net, *batch)

    def fit(self):
        off = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        trainer = pytorch_lightning.Trainer(accelerator="cpu", max_epochs=2, **off)
        trainer.fit(self, DataLoader(TRAINED, 16, shuffle=True), DataLoader(HELD_OUT, 32))


@programs.sound
def a_validation_that_fine_tunes_a_copy():
    @torch.enable_grad()
    def validate(net, inputs, targets):
        local = copy.deepcopy(net).train()
        optimizer = torch.optim.SGD(local.parameters(), 0.1)
        optimizer.zero_grad()
        F.cross_entropy(local(inputs[:16]), targets[:16]).backward()
        optimizer.step()
        local(inputs[16:])

    Adapting(validate).fit()


def test_the_table_has_the_model_and_only_the_last_of_its_copies():
    def program():
        model = train(epochs=1)
        for _ in range(12):
            train(copy.deepcopy(model), epochs=1)

    size = sum(parameter.numel() for parameter in classifier().parameters())
    assert sum(part.trained for part in watched(program).report.training.parts) == 2 * size


@programs.fails("effects/evaluation_mode")
def a_validation_that_only_turns_training_mode_on():
    Adapting(lambda net, inputs, _: net.train()(inputs)).fit()


def with_two_optimizers_for_one_loss(clipped):
    model = classifier()
    body, head = adam(model[0]), adam(model[2])
    for _ in range(48):
        model.zero_grad()
        F.cross_entropy(model(X), Y).backward()
        body.step()
        nn.utils.clip_grad_norm_(model[clipped].parameters(), 1.0)
        head.step()


@programs.sound
def clipping_between_two_steps_for_the_second():
    with_two_optimizers_for_one_loss(clipped=2)


@programs.fails("outcome/clipping", "after the update")
def clipping_between_two_steps_for_the_first():
    with_two_optimizers_for_one_loss(clipped=0)


@programs.notes("effects/evaluation_mode")
def a_policy_that_acts_with_its_dropout():
    policy = classifier(nn.Dropout(0.1))
    optimizer = adam(policy)
    for _ in range(4):
        with torch.no_grad():
            actions = torch.stack([policy(observation).argmax() for observation in X[:32]])
        for _ in range(8):
            optimizer.zero_grad()
            F.cross_entropy(policy(X[:32]), actions).backward()
            optimizer.step()


@pytest.mark.parametrize("name", programs)
def test_just_what_is_amiss_is_found(name):
    programs.judge(name)
