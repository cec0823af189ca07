"""After the step, `engine.state.batch` is still the batch from before `prepare_batch`."""

import torch
from ignite.engine import Events, create_supervised_evaluator

evaluator = create_supervised_evaluator(torch.nn.Identity(), device="meta")
devices = []
evaluator.add_event_handler(Events.ITERATION_COMPLETED, lambda: devices.append(evaluator.state.batch[0].device.type))
state = evaluator.run([(torch.ones(1), torch.ones(1))])
print(f"control, the step: expected a batch on meta, seen {state.output[0].device.type}")
print(f"a handler after it: expected a batch on meta, seen {devices[0]}")
assert (state.output[0].device.type, devices) == ("meta", ["cpu"])
