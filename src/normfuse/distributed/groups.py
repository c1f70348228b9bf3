"""Process groups. None is the default group, or one rank if torch.distributed is not in use."""

import torch.distributed as dist

Group = dist.ProcessGroup | None


def size(group: Group) -> int:
    return 1 if _alone(group) else dist.get_world_size(group)


def rank(group: Group) -> int:
    return 0 if _alone(group) else dist.get_rank(group)


def checked(caller: str, group: object) -> Group:
    if group is dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"{caller}: group does not contain this rank, {dist.get_rank()}")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{caller}: group is {type(group).__name__}, expected a ProcessGroup")
    return group


def _alone(group: Group) -> bool:
    return group is None and not dist.is_initialized()
