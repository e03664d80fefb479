"""The keywords of the tabular agents: their defaults, validation and documentation."""

import inspect
import math
import os
import textwrap
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Literal, TypedDict

from numpy.typing import ArrayLike

from drl_agents.core.objectives import Objective, check_objective
from drl_agents.core.support import build_uniform_support
from drl_envs.arrays import Floats
from drl_envs.checks import check_count, check_finite, check_gamma, check_number

type Sampling = Literal["generative", "trajectory"]
type SpeedyVariant = Literal["adjusted", "unadjusted"]

# The initial ε, the final ε, and the fraction of `learn` between them.
EPSILON_SCHEDULE = 1.0, 0.2, 0.5

_POLICY_TYPE = "policy : array_like, callable, dict, DataFrame or object with `predict`"
_POLICY_DESCRIPTION = """
    The policy to evaluate: action indices (S,), probabilities (S, A), an agent or solution; or a
    function, dict or table of the observation, which is a label if the env's model has labels."""
# The sections that the agents' docstrings share, by their placeholder.
SHARED_DOCS = frozendict(
    env="""env : str, FiniteMDP, gymnasium.Env, gymnasium.vector.VectorEnv or VecEnv
    An env with finite observation and action spaces, its id, or a model.""",
    policy=_POLICY_TYPE + _POLICY_DESCRIPTION,
    optional_policy=f"{_POLICY_TYPE}, optional{_POLICY_DESCRIPTION} None selects control.",
    raises="""Raises
------
TypeError
    If a space is not finite, or a keyword is unknown.
ValueError
    If an argument is invalid, or the table would exceed 2 GiB.""",
)


class Keywords(TypedDict, total=False):
    """The fields of `Settings` that every constructor takes, for type checkers and editors."""

    gamma: float | None
    horizon: int | None
    objective: Objective | None
    n_atoms: int | None
    v_min: float | None
    v_max: float | None
    omega: float | None
    learning_rate: float | None
    initial: Literal["random"] | ArrayLike | None
    burn_in: int | None
    sampling: Sampling | None
    train_freq: int | tuple[int, Literal["step"]] | None
    exploration_initial_eps: float | None
    exploration_final_eps: float | None
    exploration_fraction: float | None
    seed: int | None
    verbose: int
    tensorboard_log: str | os.PathLike[str] | None


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> object:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")
    return value


def _check_initial(name: str, value: Any) -> str | Floats:
    if not isinstance(value, str):
        return check_finite(name, value).copy()
    if value != "random":
        raise ValueError(f'{name} must be "random" or an array, not {value!r}')
    return value


def _check_train_freq(name: str, value: object) -> int:
    match value:
        case (step_count, "step"):
            value = step_count
    return check_count(name, value)


def _check_verbose(name: str, value: object) -> int:
    return check_count(name, int(value) if isinstance(value, bool) else value, minimum=0)


_check_fraction = partial(check_number, low=0, high=1)


def _define_keyword(check: Any, type_name: str, description: str, default: Any = None) -> Any:
    """Return a field with its validator ``check(name, value)`` and its documentation."""
    return field(default=default, metadata={"check": check, "type": type_name}, doc=description)


@dataclass
class Settings:
    """The validated keywords of an agent. None selects the default that the field describes."""

    gamma: float | None = _define_keyword(
        lambda _, value: check_gamma(value),
        "float",
        "The discount, in [0, 1]. The default is the model's, else 1 with a `horizon`, else 0.99.",
    )
    horizon: int | None = _define_keyword(
        lambda name, value: None if value == math.inf else check_count(name, value),
        "int",
        "The number of steps H after which an episode ends. The step is then part of the state, "
        "and the tables get a leading axis for it. By default the return has no step limit.",
    )
    objective: Objective | None = _define_keyword(
        lambda _, value: check_objective(value),
        "CVaR, MeanCVaR, VaR, ProbabilityAbove or MeanVariance",
        "The objective of the whole episode's return to maximise, in place of its mean. The "
        "actions then depend on the return so far, which `predict` carries in its state.",
    )
    n_atoms: int | None = _define_keyword(
        partial(check_count, minimum=2),
        "int",
        "The number of atoms N of one support for all pairs, as in the paper. Without `n_atoms`, "
        "`v_min` and `v_max` each pair has its own atoms; with any, the rest are chosen. "
        "With an `objective`, the number of budgets; of a quantile agent, the number of quantiles.",
    )
    v_min: float | None = _define_keyword(check_number, "float", "The lowest atom of that support.")
    v_max: float | None = _define_keyword(
        check_number, "float", "The highest atom of that support."
    )
    omega: float | None = _define_keyword(
        _check_fraction,
        "float",
        "The step size at a pair's k-th visit is 1 / k**omega, as in the paper. By default it "
        "is L / (L + k), where L is the pair's discounted episode length.",
    )
    learning_rate: float | None = _define_keyword(
        partial(_check_fraction, brackets="(]"),
        "float",
        "A constant step size in (0, 1], instead of `omega`.",
    )
    initial: Literal["random"] | Floats | None = _define_keyword(
        _check_initial,
        '"random" or array_like',
        'The initial table: by default a point mass at 0, and "random" as in the paper. An array '
        "holds probabilities (S, A, N) or (N,) and needs `v_min` and `v_max`; for agents that "
        "learn only means it holds values (S, A) or one number.",
    )
    burn_in: int | None = _define_keyword(
        partial(check_count, minimum=0),
        "int",
        "The number of initial sweeps that the running mean drops; 0 is the paper's algorithm. "
        "By default their weight decays with the initial table's share of them.",
    )
    rule: SpeedyVariant | None = _define_keyword(
        partial(_check_choice, choices=("adjusted", "unadjusted")),
        '{"adjusted", "unadjusted"}',
        "The variant of speedy control.",
    )
    sampling: Sampling | None = _define_keyword(
        partial(_check_choice, choices=("generative", "trajectory")),
        '{"generative", "trajectory"}',
        "Whether to sweep every pair of the model, or to act in the env. The default is "
        '"generative" for a `FiniteMDP` and for the unwrapped envs of `drl_envs`.',
    )
    train_freq: int | None = _define_keyword(
        _check_train_freq,
        "int",
        "The env steps between updates along trajectories; 1 is the per-step rule. By default a "
        "batch grows from 8 to 512 transitions.",
    )
    exploration_initial_eps: float | None = _define_keyword(
        _check_fraction,
        "float",
        "The exploration rate ε at the start of `learn`; 1 by default. Any of the three "
        "exploration keywords replaces directed exploration with ε-greedy.",
    )
    exploration_final_eps: float | None = _define_keyword(
        _check_fraction, "float", "The final ε; 0.2 by default."
    )
    exploration_fraction: float | None = _define_keyword(
        _check_fraction,
        "float",
        "The fraction of `learn` over which ε falls linearly; 0.5 by default.",
    )
    seed: int | None = _define_keyword(
        partial(check_count, minimum=0),
        "int",
        "The seed of the agent's generators, which also seed the env.",
    )
    verbose: int = _define_keyword(_check_verbose, "int", "1 prints progress in `learn`.", 0)
    tensorboard_log: str | None = _define_keyword(
        lambda _, path: os.fspath(path),
        "str or path",
        "The directory for TensorBoard logs. It needs the sb3 extra.",
    )

    def __post_init__(self) -> None:
        for keyword in fields(self):
            if (value := getattr(self, keyword.name)) is not None or keyword.default is not None:
                setattr(self, keyword.name, keyword.metadata["check"](keyword.name, value))
        if self.v_min is not None and self.v_max is not None:
            build_uniform_support(self.v_min, self.v_max, 2)
        if self.omega is not None and self.learning_rate is not None:
            raise ValueError("give omega or learning_rate, not both")

    def clear_keywords(self, names: Collection[str]) -> Settings:
        """Return a copy in which the keywords in `names` are None."""
        defaults: dict[str, Any] = dict.fromkeys(names)
        return replace(self, **defaults)

    @property
    def has_support(self) -> bool:
        """Whether a keyword describes one support for all pairs."""
        return (self.n_atoms, self.v_min, self.v_max) != (None, None, None)

    @property
    def is_exploration_directed(self) -> bool:
        return self._get_exploration_keywords() == (None, None, None)

    def compute_exploration_rate(self, progress: float, is_control: bool) -> float:
        """Return ε after a fraction `progress` of `learn`."""
        initial, final, fraction = (
            default if value is None else value
            for value, default in zip(
                self._get_exploration_keywords(), EPSILON_SCHEDULE, strict=True
            )
        )
        if self.is_exploration_directed:
            # Control must compare the actions near its policy, but evaluation need not.
            return final if is_control else 0.0
        return final if progress >= fraction else initial - (initial - final) * progress / fraction

    def _get_exploration_keywords(self) -> tuple[float | None, ...]:
        return self.exploration_initial_eps, self.exploration_final_eps, self.exploration_fraction


def list_keywords(unused: Collection[str]) -> list[str]:
    """Return the names of the settings that are not `unused`."""
    return [keyword.name for keyword in fields(Settings) if keyword.name not in unused]


def document_keywords[AgentClass: type[Any]](agent_class: AgentClass) -> AgentClass:
    """Put an agent's own keywords in its signature, and fill in its docstring's placeholders."""
    signature = inspect.signature(agent_class.__init__)
    *parameters, _ = signature.parameters.values()
    entries = []
    for keyword in fields(Settings):
        name, default = keyword.name, keyword.default
        if name not in agent_class.unused_settings and name not in signature.parameters:
            kind, annotation = inspect.Parameter.KEYWORD_ONLY, Keywords.__annotations__[name]
            parameters.append(inspect.Parameter(name, kind, default=default, annotation=annotation))
            suffix = "optional" if default is None else f"default {default}"
            description = textwrap.indent(textwrap.fill(str(keyword.doc), 92), "    ")
            entries.append(f"{name} : {keyword.metadata['type']}, {suffix}\n{description}")
    agent_class.__init__.__signature__ = signature.replace(parameters=parameters)
    docstring = inspect.cleandoc(agent_class.__doc__ or "")
    for placeholder, text in (SHARED_DOCS | {"keywords": "\n".join(entries)}).items():
        docstring = docstring.replace(f"{{{placeholder}}}", text)
    agent_class.__doc__ = docstring
    return agent_class
