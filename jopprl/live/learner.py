"""An agent and its learned state, stored as the flat lists of device arrays that its compiled steps take."""

from typing import Any

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jopprl.agents.base import Agent
from jopprl.compiler import fingerprints, lowering
from jopprl.compiler.jit import to_arrays
from jopprl.live import compiled_steps, termination
from jopprl.live.compiled_steps import EpisodeRecord, LearnedState, StepInputs
from jopprl.live.successor_index import SuccessorIndex
from jopprl.mdp.task import Task
from jopprl.simulation import batch_sizing, memory_estimate
from jopprl.simulation.agent_step import restore_static_arrays
from jopprl.simulation.diagnostics import describe_invalid_policy
from jopprl.simulation.problems import Problem
from jopprl.simulation.tracing import fingerprint_agent
from jopprl.utils import devices


class Learner:
    """An immutable agent with its state. Methods return a new learner, so a failed call leaves no partial update.

    `successor_index`, `absorbing` and `state` include the extra state of `termination`, if the model has one.
    `agent` and `task` are the user's, and never include it.

    Args:
        key: The run's key.
        agent: The agent, with its defaults filled in.
        task: The rewards, horizon, discount and available actions.
        successor_index: The sparsity pattern of the counts.
        absorbing: Booleans [S], true for the absorbing states, whose reward is 0.
        state: The learned state. By default, the agent's initial one.
    """

    def __init__(
        self,
        key: Array,
        agent: Agent,
        task: Task,
        successor_index: SuccessorIndex,
        absorbing: np.ndarray,
        state: LearnedState | None = None,
    ) -> None:
        self.key = key
        self.agent = agent
        self.task = task
        self.successor_index = successor_index
        self.absorbing = absorbing
        with devices.use_device(None):  # a single run is never faster on an accelerator
            self._trace_settings = self._make_trace_settings()
            self._device = devices.get_devices()[0] if jax.default_backend() != "cpu" else None

        self._input_leaves, inputs_treedef = jax.tree.flatten(self._make_inputs())
        state = self.init_state() if state is None else self._put_on_device(state)
        self._state_treedef: Any  # mypy cannot resolve the operators of `PyTreeDef`
        self._state_leaves, self._state_treedef = jax.tree.flatten(state)
        cache_key = (inputs_treedef, self._state_treedef, self._trace_settings)
        self._jitted_plan = compiled_steps.jit_on_leaves(compiled_steps.plan_episode, *cache_key)
        self._jitted_update = compiled_steps.jit_on_leaves(compiled_steps.update_state, *cache_key)
        if self._trace_settings.fingerprint:
            # Trace immediately, while the user's code still matches the fingerprint.
            leaves = (self._input_leaves, self._state_leaves)
            self._jitted_plan.trace(*leaves, *compiled_steps.pack_plan_args(0, 0, 0.0))
            self._jitted_update.trace(*leaves, *compiled_steps.make_dummy_update_args(task.horizon))

    @property
    def state(self) -> LearnedState:
        return jax.tree.unflatten(self._state_treedef, self._state_leaves)

    @property
    def has_extra_state(self) -> bool:
        return self.successor_index.state_count > self.task.shape[-2]

    def init_state(self) -> LearnedState:
        """Return the state before the first episode."""
        return compiled_steps.jit_on_trees(compiled_steps.init_state, self._trace_settings)(self._make_inputs())

    def has_same_initial_state(self, other: "Learner") -> bool:
        def is_same_leaf(leaf: Array, other_leaf: Array) -> Array:
            return ((leaf == other_leaf) | (leaf != leaf)).all()

        return jax.tree.all(jax.tree.map(is_same_leaf, self.init_state(), other.init_state()))

    def plan_episode(self, number: int, start: int, factor: float) -> tuple[np.ndarray, float]:
        """Return the actions [H, S] and the exploration level. Raise ValueError if the policy is invalid."""
        plan_args = compiled_steps.pack_plan_args(number, start, factor)
        actions, exploration = map(
            np.asarray, self._jitted_plan(self._input_leaves, self._state_leaves, *plan_args)
        )
        if actions.max() >= self.successor_index.action_count:
            raise ValueError(
                f"The policy is invalid at episode {number}{self._explain_invalid_actions(actions, plan_args)}"
            )
        return actions[:, : self.task.shape[-2]], float(exploration)

    def add_episode(self, record: EpisodeRecord) -> "Learner":
        """Return the learner after one more episode."""
        transitions = (record.states[:-1], record.actions, record.states[1:])
        learner = self.allocate_slots(*(column[: record.counted_step_count] for column in transitions))
        update_args = compiled_steps.pack_update_args(record, learner.successor_index.find_slots(*transitions))
        state_leaves = learner._jitted_update(learner._input_leaves, learner._state_leaves, *update_args)
        return learner._replace_attributes(_state_leaves=state_leaves)

    def allocate_slots(self, states: np.ndarray, actions: np.ndarray, next_states: np.ndarray) -> "Learner":
        """Return a learner whose counts have a slot for each of these transitions."""
        index = self.successor_index.add_transitions(states, actions, next_states)
        if index is self.successor_index:
            return self
        if index.slot_count == self.successor_index.slot_count:
            return self.replace_inputs(successor_index=index)
        state = index.reindex_matrices(self.state, self.successor_index)
        return Learner(self.key, self.agent, self.task, index, self.absorbing, state)

    def replace_inputs(self, **changes: Task | SuccessorIndex | np.ndarray) -> "Learner":
        """Return a learner with a new `task`, `successor_index` or `absorbing`.

        The shapes must not change, so nothing is compiled.
        """
        learner = self._replace_attributes(**changes)
        learner._input_leaves = jax.tree.leaves(learner._make_inputs())
        return learner

    def replace_rewards(self, rewards: np.ndarray | None) -> "Learner":
        """Return a learner with other known rewards, and the same learned state."""
        return self.replace_inputs(task=self.task.with_rewards(rewards))

    def replace_state(self, state: LearnedState) -> "Learner":
        """Return a learner with another learned state, which must have the same pytree structure."""
        _, task = self._get_model()
        leaves, treedef = jax.tree.flatten(restore_static_arrays(self.successor_index.make_matrix(), task, state))
        if treedef != self._state_treedef:
            raise ValueError(
                f"The memory of {self.agent.label} must have the structure {self._state_treedef}, got {treedef}"
            )
        return self._replace_attributes(_state_leaves=self._put_on_device(leaves))

    def reset_state(self) -> "Learner":
        """Return a learner in its initial state."""
        return self.replace_state(self.init_state())

    def _explain_invalid_actions(self, actions: np.ndarray, plan_args: tuple) -> str:
        """Plan again, and return the location and the cause of the invalid `actions`, as the end of a message."""
        report_plan = compiled_steps.jit_on_trees(compiled_steps.report_plan, self._trace_settings)
        report = jax.device_get(report_plan(self._make_inputs(), self.state, *plan_args))
        description = describe_invalid_policy(self.agent, report)
        if description is not None:
            return description
        step, state = np.argwhere(actions >= self.successor_index.action_count)[-1]
        return (
            f", step {step}, state {state}: {self.agent.label} returned values that define no action distribution"
        )

    def _make_trace_settings(self) -> compiled_steps.TraceSettings:
        """Return the settings of the compiled steps. Raise ValueError if they would not fit in memory."""
        agent, task = self._get_model()
        rows = self.successor_index.make_matrix()
        problem = Problem(rows, task, np.zeros(rows.states), fixed_start=True)
        batch_sizing.require_memory(agent, problem, episodes=1, seeds=1)
        fingerprint = fingerprints.combine_fingerprints(fingerprint_agent(agent, rows, task))
        truncation = memory_estimate.get_agent_truncation(agent, rows)
        return compiled_steps.TraceSettings(lowering.get_config(), fingerprint, truncation)

    def _get_model(self) -> tuple[Agent, Task]:
        """Return the agent and the task, with the extra state if there is one."""
        if self.has_extra_state:
            return termination.add_extra_state_to_priors(self.agent), termination.add_extra_state_to_task(self.task)
        return self.agent, self.task

    def _make_inputs(self) -> StepInputs:
        agent, task = self._get_model()
        successors = self.successor_index.make_matrix().successors
        inputs = StepInputs(agent, task, self.absorbing, successors, jax.random.key_data(self.key))
        return self._put_on_device(to_arrays(inputs))

    def _put_on_device(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree, self._device)

    def _replace_attributes(self, **changes: Any) -> "Learner":
        learner = object.__new__(Learner)
        vars(learner).update(vars(self) | changes)
        return learner
