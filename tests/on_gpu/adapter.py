"""The reference trainer on one card, for `hook-conformance run --trainer tests.on_gpu.adapter:OnCuda`."""

import torch

from conformance import Feature
from conformance.adapters.reference import ReferenceAdapter


class OnCuda(ReferenceAdapter):
    device = "cuda"

    def describe(self):
        described = super().describe()
        features = described.features - {Feature.RANKS}  # NCCL refuses two ranks on one card.
        return described.model_copy(update={"name": f"reference on {self.device}", "features": features})

    def trainer_arguments(self, kit, call):
        arguments = super().trainer_arguments(kit, call)
        for plugin in arguments.get("plugins", ()):
            if (for_cpu := getattr(plugin, "scaler", None)) is not None:
                plugin.scaler = torch.amp.GradScaler(self.device)
                plugin.scaler.load_state_dict(for_cpu.state_dict())
        return {**arguments, "accelerator": self.device, "devices": 1}


class OnCpu(OnCuda):
    device = "cpu"
