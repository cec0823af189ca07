"""What a step passes to a custom hook."""

from spec import Hook


def custom_arguments(hook: Hook) -> dict[str, str]:
    return {each.name: f"the value of {each.name}" for each in hook.parameters}
