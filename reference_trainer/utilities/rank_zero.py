"""Work that only the first process of a job should do, at the path where Lightning keeps it."""

from reference_trainer._base.rank_zero import rank_zero_info, rank_zero_only, rank_zero_warn

__all__ = ["rank_zero_info", "rank_zero_only", "rank_zero_warn"]
