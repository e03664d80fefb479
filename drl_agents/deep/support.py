"""The adaptive support of a categorical head, which C51 and D4PG share."""

import warnings
from abc import abstractmethod

import torch
from torch import Tensor

from drl_agents.deep.base import DistributionalAlgorithm
from drl_agents.deep.buffers import Batch
from drl_agents.deep.heads.categorical import CategoricalHead
from drl_agents.deep.losses import Particles
from drl_agents.deep.ranges import ReplayRewards, ValueRange
from drl_envs.arrays import Floats

# Targets stay on the device, and their range is fetched once per this many of them.
CHECK_INTERVAL = 2048
# A round samples each stored transition this often on average, so that it misses few.
ROUND_PASSES = 4
# The support narrows if the targets of a whole round fit into this fraction of its width.
NARROWING_THRESHOLD = 0.7
# The minimum width of the support relative to the reward range, in case all rewards become 0.
MIN_WIDTH_FRACTION = 1e-4
# The number of observations on which the head is refitted when the support changes.
REFIT_SAMPLE_SIZE = 1024
# The mass ignored in each tail of a target, because a softmax is nowhere zero.
TAIL_MASS = 0.01


class AdaptiveSupport(DistributionalAlgorithm):
    """Moves each bound of the support that the user left None, and warns if a given one clips.

    The support starts at the observed returns, widens when a Bellman target falls outside, and
    narrows when the targets leave much of it unused.
    """

    # Saved models store these five attributes by name, so the names are part of the file format.
    _reward_range = ValueRange(0, 0)
    _round_range = ValueRange()  # The range of the targets in the current round.
    _round_size = 0  # Their number.
    _most_stored = 0  # The peak buffer size, so that a reloaded model does not narrow early.
    _warned = False

    @abstractmethod
    def _get_heads(self) -> tuple[CategoricalHead, CategoricalHead]:
        """Return the online and the target network's head."""

    @abstractmethod
    def _compute_head_inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the features (B, F) that each of the two heads gets at the batch's first step."""

    def _setup_model(self) -> None:
        self._pending_targets: list[tuple[Tensor, ...]] = []
        # A saved model holds the ranges as lists.
        self._reward_range = ValueRange(*self._reward_range)
        self._round_range = ValueRange(*self._round_range)
        super()._setup_model()

    @property
    def atoms(self) -> Floats:
        """The current support, shape (N,)."""
        return self._head.atoms.numpy(force=True).astype(float)

    @property
    def _head(self) -> CategoricalHead:
        return self._get_heads()[0]

    @property
    def _support_range(self) -> ValueRange:
        return ValueRange(*self.atoms[[0, -1]].tolist())

    def _on_learn_start(self) -> None:
        super()._on_learn_start()
        self._warned = False

    def _on_learn_end(self) -> None:
        if self._pending_targets:
            self._update_support()
            self._warn_if_clipped()
        super()._on_learn_end()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        if self._most_stored == 0:
            self._most_stored = self.replay_buffer.size() * self.n_envs
            self._record_rewards(self._sample_batch(batch_size)[0].rewards)
        super().train(gradient_steps, batch_size)

    def _on_update(self, batch: Batch, target: Particles) -> None:
        assert target.probabilities is not None
        self._pending_targets.append((batch.rewards, target.values, target.probabilities))
        if len(self._pending_targets) * len(batch.rewards) >= CHECK_INTERVAL:
            self._update_support()

    def _update_support(self) -> None:
        """Widen the support for the pending targets, and narrow it at the end of a round."""
        rewards, values, probabilities = map(torch.cat, zip(*self._pending_targets, strict=True))
        self._pending_targets.clear()
        was_initialised = bool(self._head.placed)
        self._record_rewards(rewards)
        if was_initialised:
            target_range = _compute_central_range(values, probabilities)
            self._round_range |= target_range
            self._round_size += len(values)
            self._widen_support(target_range)
        self._most_stored = max(self._most_stored, self.replay_buffer.size() * self.n_envs)
        if self._round_size >= ROUND_PASSES * max(self._most_stored, CHECK_INTERVAL):
            self._warn_if_clipped()
            self._narrow_support(self._round_range)
            self._round_range, self._round_size = ValueRange(), 0
        self.logger.record("train/v_min", self._support_range.low)
        self.logger.record("train/v_max", self._support_range.high)

    def _record_rewards(self, rewards: Tensor) -> None:
        """Extend the reward range, and initialise the support at the first nonzero reward."""
        reward_range = self._reward_range = self._reward_range | _compute_range(rewards)
        if reward_range.width > 0 and not self._head.placed:
            observed = self._read_replay_rewards().compute_observed_range(self.gamma)
            bounds = (reward_range | observed).add_padding() & reward_range.bound_sums()
            self._head.initialise_support(bounds.apply_fixed_bounds(*self._head.fixed_bounds))
            self._get_heads()[1].load_state_dict(self._head.state_dict())

    def _widen_support(self, target_range: ValueRange) -> None:
        current = self._support_range
        padded = (current | target_range).add_padding()
        padded &= current | self._reward_range.bound_sums()
        self._move_support(
            ValueRange(
                padded.low if target_range.low < current.low else current.low,
                padded.high if target_range.high > current.high else current.high,
            )
        )

    def _narrow_support(self, target_range: ValueRange) -> None:
        current = self._support_range
        bounds = target_range.add_padding() & current
        width = bounds.apply_fixed_bounds(*self._head.fixed_bounds).width
        min_width = MIN_WIDTH_FRACTION * self._reward_range.width
        if min_width < width < NARROWING_THRESHOLD * current.width:
            self._move_support(bounds)

    @torch.no_grad()
    def _move_support(self, bounds: ValueRange) -> None:
        bounds = bounds.apply_fixed_bounds(*self._head.fixed_bounds)
        if bounds == self._support_range.apply_fixed_bounds(*self._head.fixed_bounds):
            return
        was_training = self.policy.training
        self.policy.set_training_mode(False)
        inputs = self._compute_head_inputs(self._sample_batch(REFIT_SAMPLE_SIZE)[0])
        self.policy.set_training_mode(was_training)
        for head, features in zip(self._get_heads(), inputs, strict=True):
            head.move_support(bounds, features)

    def _warn_if_clipped(self) -> None:
        """Warn if both the targets and the observed returns exceed a fixed bound.

        Either alone gives false positives: an untrained network has mass on every atom, and
        exploration observes returns that the greedy policy does not.
        """
        current, target_range = self._support_range, self._round_range
        v_min, v_max = self._head.fixed_bounds
        clips_low = v_min is not None and target_range.low < current.low
        clips_high = v_max is not None and target_range.high > current.high
        if self._warned or not (clips_low or clips_high):
            return
        replay_rewards = self._read_replay_rewards()
        observed = replay_rewards.compute_observed_range(self.gamma)
        low, high = current.add_margin(0.5 * current.width / len(self.atoms))
        if (clips_low and observed.low < low) or (clips_high and observed.high > high):
            self._warned = True
            suggested = current | (
                replay_rewards.compute_invariant_range(self.gamma) if self.gamma < 1 else observed
            )
            warnings.warn(
                f"{type(self).__name__}'s support [{current.low:g}, {current.high:g}] clips the "
                f"observed returns, which range from {observed.low:g} to {observed.high:g}. "
                f"Use v_min={suggested.low:g}, v_max={suggested.high:g}, "
                "or omit both for an adaptive support.",
                stacklevel=4,
            )

    def _read_replay_rewards(self) -> ReplayRewards:
        return ReplayRewards.from_buffer(self.replay_buffer, self._vec_normalize_env)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_pending_targets"]


def _compute_central_range(values: Tensor, probabilities: Tensor) -> ValueRange:
    """Return the smallest range that contains each row (B, N), except `TAIL_MASS` per tail."""
    levels = values.new_tensor([TAIL_MASS, 1 - TAIL_MASS]).repeat(len(values), 1)
    return _compute_range(values.gather(1, torch.searchsorted(probabilities.cumsum(dim=1), levels)))


def _compute_range(values: Tensor) -> ValueRange:
    return ValueRange(values.min().item(), values.max().item())
