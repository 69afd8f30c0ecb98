"""Turns an estimate into a `Plan`, or into the text of a refusal."""

from __future__ import annotations

from snugrl.algorithms.policies.groups import policy_groups
from snugrl.algorithms.policies.learner import REPLAY_PREFIX
from snugrl.compiling import tree_bytes
from snugrl.config.policies import NETWORK
from snugrl.config.settings import Settings
from snugrl.config.units import format_size
from snugrl.envs.team import list_agents
from snugrl.resources.budget import PARENT_BYTES, Resources, gpu_share_bytes, logger_bytes
from snugrl.resources.estimate import Estimate
from snugrl.resources.other_machine import other_machine_notes
from snugrl.resources.probe import SAME_OBS_NOTE, Probe
from snugrl.resources.storage import storage_choice
from snugrl.resources.suggestions import BATCH_KEY, Shortfall
from snugrl.resources.workers import WorkerCount, extra_eval_envs
from snugrl.runs.plan import (
    ENV_GRANTS_ITEM,
    SMALL_SHM,
    Adjustment,
    Disk,
    GpuUse,
    Memory,
    Plan,
    Process,
    item_lines,
    learner_gpu_bytes,
    pluralize,
)
from snugrl.system.machine import Gpu
from snugrl.system.usage import other_programs
from snugrl.training.fused_selfplay import why_not_compiled
from snugrl.training.train_spec import TrainSpec

_MANY_ROWS = 10_000


def describe(
    train_spec: TrainSpec,
    probe: Probe,
    resources: Resources,
    worker_count: WorkerCount,
    needs: Estimate,
    disk: int,
    *,
    left_device: bool,
    wave: Adjustment,
) -> Plan:
    """`left_device` says that the replay buffer did not fit on the device, so that the host loop is used."""
    settings, trainers = train_spec.settings, resources.trainers
    at_once = "one" if trainers * needs.width == 1 else trainers * needs.width
    seeds = f"seed {settings.seed}" if settings.seeds == 1 else f"each of {settings.seeds} seeds, {at_once} at a time"
    values = {"algo.name": settings.algo.name, "envs": settings.envs, "device": "cpu"}
    adjustments = [
        Adjustment(key=key, value=value, why=why)
        for key, value in values.items()
        if (why := resources.reasons.get(key))
    ]
    if worker_count.why and not probe.jax_env:
        adjustments.append(Adjustment(key="workers", value=worker_count.workers, why=worker_count.why))
    if settings.replay and settings.replay.storage == "auto":
        adjustments.append(storage_choice(train_spec.stored_layout, needs.replay, left_device=left_device))
    if settings.seeds > trainers and (probe.jax_env or train_spec.fused or settings.seeds_per_wave):
        adjustments.append(wave)
    return Plan(
        fits=True,
        title=f"{settings.algo.name} on {settings.env}: {pluralize(settings.steps, 'step')} for {seeds}",
        device="gpu" if resources.gpu else "cpu",
        loop="fused" if train_spec.fused else "host",
        workers=worker_count.workers,
        learners=resources.learners,
        seeds_per_wave=min(settings.seeds, trainers * needs.width),
        cores=resources.cores.amount,
        cores_limit=resources.cores.source,
        spaces=train_spec.spec.describe(cnn=settings.net.cnn)
        | _policies(train_spec)
        | _opponents(settings)
        | _data(train_spec),
        updates=train_spec.algorithm.describe(),
        memory=Memory(
            budget_bytes=resources.budget.amount,
            peak_bytes=needs.total("host"),
            limit=resources.budget.source,
            items=needs.items,
        ),
        disk=Disk(free_bytes=disk, planned_bytes=needs.disk_bytes),
        shm_bytes=resources.machine.shm_bytes,
        processes=_processes(settings, probe, resources, needs),
        gpus=[
            GpuUse(index=gpu.index, free_bytes=gpu.free_bytes, planned_bytes=size)
            for gpu, size in needs.gpu_bytes.items()
        ],
        adjustments=adjustments,
        notes=[
            *other_machine_notes(resources),
            *resources.notes,
            *_learner_notes(train_spec, resources),
            *_process_notes(settings, probe, resources, needs),
            *_settings_notes(train_spec, probe),
        ],
    )


def _policies(train_spec: TrainSpec) -> dict[str, str]:
    """A line on each policy: its agents, and how it acts or learns."""
    settings, spec, lines = train_spec.settings, train_spec.spec, {}
    groups = policy_groups(settings, spec)
    for name, numbers, team, own in groups if spec.group else ():
        assert spec.group is not None
        member = train_spec.policies and train_spec.policies.members[name]
        frozen = ", frozen" if own.init_from or settings.init_from else ", frozen at random weights"
        how = [f"{(member.settings if member else settings).algo.name}{'' if own.train else frozen}"]
        how = how if own.acts == NETWORK else [f"acts by {own.acts}" if ":" in own.acts else "acts at random"]
        how += ["one network"] * (own.acts == NETWORK and len(numbers) > 1)
        if spec.team and settings.named_policies and len(groups) > 1:
            how.append(f"in the team {team}" if own.team else "a team of its own")
        if train_spec.policies and REPLAY_PREFIX + name in train_spec.state:
            how.append(
                f"with its own replay buffer of {format_size(tree_bytes(train_spec.state[REPLAY_PREFIX + name]))}"
            )
        lines[f"policy {name}"] = f"{list_agents([spec.group.agents[each] for each in numbers])}: {', '.join(how)}"
    if spec.team and spec.team.shaped:
        steps = round(settings.reward_shaping * (settings.algo.schedule_steps or settings.steps))
        lines["shaping"] = (
            f'info["shaped_reward"] counts in learning, less and less until step {steps:,}, and in no score'
        )
    return lines


def _data(train_spec: TrainSpec) -> dict[str, str]:
    dataset, settings = train_spec.dataset, train_spec.settings
    if not (dataset and settings.replay):
        return {}
    use = "" if train_spec.offline else f", for {settings.replay.data_share:.0%} of each batch"
    use += f", {share:.0%} of them held out" if (share := settings.algo.held_out_share) else ""
    return {"data": f"{pluralize(sum(dataset.lengths), 'step')} in {pluralize(len(dataset.lengths), 'episode')}{use}"}


def _opponents(settings: Settings) -> dict[str, str]:
    shares = settings.selfplay.opponents if settings.selfplay else {}
    listed = ", ".join(f"{name} {share / sum(shares.values()):.0%}" for name, share in shares.items() if share)
    return {"opponents": listed} if listed else {}


def _processes(settings: Settings, probe: Probe, resources: Resources, needs: Estimate) -> list[Process]:
    envs = 0 if needs.placements else settings.envs + extra_eval_envs(settings, probe)
    processes = []
    for gpu in resources.gpus[:: resources.local_learners] or [resources.env_gpu]:
        size = learner_gpu_bytes(needs.items) + envs * gpu_share_bytes(gpu, settings.env_gpu_memory) if gpu else 0
        processes.append(_process("trainer", needs.trainer_bytes, envs, resources.threads, gpu, size))
    for remote in resources.remote_learners:
        threads, size = int(remote.request.cores), learner_gpu_bytes(needs.items)
        processes.append(_process("learner", needs.learner_bytes, 0, threads, None, size))
        processes[-1].node = remote.node.name
    for worker in needs.placements:
        role, size, node = "actor" if settings.has_actors else "worker", worker.gpu_bytes, worker.node
        if node and worker.request and node.devices:
            size = gpu_share_bytes(node.devices[0], worker.request.gpu)
        process = _process(role, needs.worker_bytes, worker.env_slice.copies, worker.threads, worker.gpu, size)
        process.node = node.name if node else None
        processes.append(process)
    processes += [_process("logger", logger_bytes(name)) for name in settings.loggers]
    return [*processes, _process("parent", PARENT_BYTES)] if settings.supervise else processes


def _process(
    role: str, memory: int, envs: int = 0, threads: int = 1, gpu: Gpu | None = None, gpu_bytes: int = 0
) -> Process:
    index = gpu.index if gpu else None
    return Process(role=role, envs=envs, threads=threads, gpu=index, gpu_bytes=gpu_bytes, memory_bytes=memory)


def _learner_notes(train_spec: TrainSpec, resources: Resources) -> list[str]:
    envs, learners = train_spec.settings.envs, resources.learners
    if not (train_spec.fused and envs % learners):
        return []
    return [f"envs={envs} does not divide among {learners} learners. Each steps them all, and only batches are split."]


def _process_notes(settings: Settings, probe: Probe, resources: Resources, needs: Estimate) -> list[str]:
    notes, workers, cores, shm = [], len(needs.placements), resources.cores.amount, resources.machine.shm_bytes
    if workers > cores and not settings.workers_on_cluster:
        notes.append(f"{workers} workers share {pluralize(cores, 'core')}, which helps only if the env mostly waits.")
    if workers and not settings.workers_on_cluster and shm <= max(SMALL_SHM, needs.bytes_of("transport")):
        notes.append(
            f"/dev/shm has only {format_size(shm)} free. Workers use anonymous shared memory, which it does not limit."
        )
    if settings.env_gpu_memory and (settings.has_actors or not workers):
        where = "stays on the CPU" if workers or not resources.gpu else "takes from the learner's part"
        notes.append(f"The envs share a process with a policy, so one that is itself written in JAX {where}.")
    if resources.trainers > 1 and not probe.jax_env:
        notes.append(
            f"Each of the {resources.trainers} trainers has copies of the env, with the same {{index}} numbers."
        )
    return notes


def refusal(shortfall: Shortfall, suggestions: list[list[str]], resources: Resources, disk: int, *, exact: bool) -> str:
    """Says what is short and what would fit. Unless `exact`, nothing was compiled and the size is a lower bound."""
    needs, crowded = shortfall.estimate, resources.budget == resources.available and not resources.elsewhere
    if shortfall.where == "disk":
        spills = " and spilled replay buffer" if needs.replay and needs.replay.spill else ""
        lines = [
            f"This run's checkpoints{spills} need up to {format_size(needs.disk_bytes)}, and the disk under its "
            f"folder has {format_size(disk)} free. Free some, or give --out a folder on another disk.",
            *(f"  replay  {item.detail}" for item in needs.items if item.name == "replay"),
        ]
        if spills:
            budget = resources.budget
            lines.append(f"It spills because it may use {format_size(budget.amount)} (limit: {budget.source}).")
            lines += other_programs() if crowded else []
    elif shortfall.where == "gpu" and needs.bytes_of(ENV_GRANTS_ITEM):
        lines = ["With env_gpu_memory for every copy of the env, this run asks for more than its GPUs have free."]
        lines += [
            f"  GPU {gpu.index}  {format_size(size)} asked, {format_size(gpu.free_bytes)} free"
            for gpu, size in needs.gpu_bytes.items()
        ]
        if (visible := resources.machine.visible_devices) is not None:
            lines.append(f"CUDA_VISIBLE_DEVICES={visible!r} is set.")
    else:
        size = ("" if exact else "at least ") + format_size(needs.total(shortfall.where))
        if shortfall.where == "gpu":
            gpu = min(resources.gpus, key=lambda gpu: gpu.free_bytes)
            has = f"on GPU {gpu.index} and {format_size(gpu.free_bytes)} is free there"
            if resources.gpu_cap and resources.capped_by_user:
                has = f"on GPU {gpu.index} and may use {format_size(resources.gpu_cap)} (limit: gpu_memory)"
        else:
            has = f"and may use {format_size(resources.budget.amount)} (limit: {resources.budget.source})"
        items = [item for item in needs.items if item.where == shortfall.where]
        lines = [f"This run needs {size} {has}.", *item_lines(items)[:5]]
        if shortfall.where == "host" and crowded:
            lines += other_programs()
        for key, _, batch in (each[0].partition("=") for each in suggestions if len(each) == 1):
            if key == BATCH_KEY:
                lines.append(
                    f"The learner's temporaries are what does not fit. The largest batch that does is {batch}."
                )
    lines += [f"{'or with:     ' if i else 'It fits with:'}  {' '.join(s)}" for i, s in enumerate(suggestions)]
    if not suggestions:
        lines.append("No setting makes it fit here. It needs more room than this machine has free.")
    return "\n".join(lines + [f"Note: {note}" for note in other_machine_notes(resources)])


def _settings_notes(train_spec: TrainSpec, probe: Probe) -> list[str]:
    settings, algo, notes = train_spec.settings, train_spec.settings.algo, []
    if probe.old_api:
        notes.append("The env has the old Gym API, and is adapted. TimeLimit.truncated in its info marks a time limit.")
    if probe.vector and not probe.vector.replays and not train_spec.offline:
        notes.append("A vector env's episodes cannot be played again, so a resume restarts them. It keeps all else.")
    if probe.jax_game and (why := why_not_compiled(settings)):
        notes.append(f"Self-play is not compiled in, since {why} needs the host loop, which is slower.")
    if probe.same_obs_for_seats:
        notes.append(SAME_OBS_NOTE)
    if warmup := getattr(algo, "critic_warmup", 0):
        notes.append(
            f"algo.critic_warmup={warmup}: the actor learns nothing for so many steps, and at its full rate only from "
            f"step {2 * warmup:,}." + " This run ends before that." * (settings.steps < 2 * warmup)
        )
    if not settings.supervise:
        notes.append("supervise=false: there are no deadlines and no restarts.")
    if algo.schedule_steps != settings.steps and algo.has_schedules:
        known = getattr(algo.lr, "kind", None) != "function"
        rate = f" From there the learning rate stays at {algo.lr * algo.lr_decay_to:.3g}." * known
        notes.append(f"Schedules run over algo.schedule_steps={algo.schedule_steps}, not over steps.{rate}")
    if settings.log_every and settings.steps // settings.log_every > _MANY_ROWS:
        notes.append(
            f"log_every={settings.log_every} writes up to {settings.steps // settings.log_every:,} rows a seed."
        )
    idle_steps = train_spec.schedule.idle_rounds * train_spec.schedule.ticks * settings.envs
    if idle_steps >= settings.steps and not train_spec.offline:
        notes.append("algo.learning_starts is not below steps, so the run may end before its first update.")
    return notes
