"""The job's device meshes. Each is made once, since tensors on two equal meshes cannot be used together."""

from weakref import WeakKeyDictionary

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from reference_trainer._distributed.host_group import HostGroup

_MADE: WeakKeyDictionary[HostGroup, dict[object, DeviceMesh]] = WeakKeyDictionary()


def mesh_of(group: HostGroup, device_type: str, sizes: dict[str, int]) -> DeviceMesh:
    """Return the mesh of all ranks with these dimensions, in which neighbouring ranks differ along the last."""
    made = _MADE.setdefault(group, {})
    key = (device_type, *sizes.items())
    if key not in made:
        made[key] = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    return made[key]
