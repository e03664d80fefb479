"""The format of saved policies."""

from drl_envs.archives import ArchiveFormat

# Version 2 adds the labels, and the `policy_mask` of the model that a `RiskPolicy` holds.
POLICY_FORMAT = ArchiveFormat("drl-agents", "policy", version=2)
