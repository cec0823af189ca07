"""Decides what a call has to do with SLURM's queue."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from reference_trainer._base import slurm
from reference_trainer._base.rank_zero import rank_zero_only
from reference_trainer._base.states import TrainerFn
from reference_trainer._distributed.environments import SLURMEnvironment, is_slurm, is_torchrun
from reference_trainer._resume.resume import Resume
from reference_trainer._session import Session
from reference_trainer.trainer.requeueing.call import IS_IN_CALL, QueuedCall, Unqueued
from reference_trainer.trainer.requeueing.noted_call import NotedCall
from reference_trainer.trainer.requeueing.program import program_of

if TYPE_CHECKING:
    from reference_trainer.trainer import Trainer


def call_in_queue(trainer: Trainer, session: Session, resume: Resume, *, is_search: bool) -> Unqueued:
    environment = trainer.strategy.cluster_environment
    if is_torchrun(environment):
        environment = SLURMEnvironment()
    job = slurm.job_to_requeue()
    if job is None or not (is_slurm(environment) and environment.auto_requeue and environment.requeue_signal):
        return Unqueued()
    if slurm.is_interactive() or not SLURMEnvironment.detect() or IS_IN_CALL.get():
        return Unqueued()  # A call from a hook is made again with that hook.
    program = program_of(job, slurm.restarts(), os.getpid())
    program.stand_by(environment.requeue_signal)
    leaves_no_trace = is_search or trainer.fast_dev_run or (session.ranks.size == 1 and rank_zero_only.rank)
    has_state = session.fn is TrainerFn.FITTING or (session.fn is not TrainerFn.PREDICTING and trainer.loggers)
    if has_state and not leaves_no_trace:
        return NotedCall(program, environment.requeue_signal, trainer, session, resume)
    return QueuedCall(program, environment.requeue_signal, session)
