Settings and arguments:
  bad_output_file: an output file has the wrong suffix, or its folder does not exist
  config_encoding: a config file is not UTF-8, or UTF-16 with a byte-order mark
  config_missing: the config file does not exist
  config_too_deep: a config is nested too deeply
  config_too_large: a config file is over the size limit
  config_unreadable: the config file cannot be read
  duplicate_key: a key is given twice
  invalid_argument: an argument of a command or of `Buffer` has a value that it cannot take
  invalid_assignment: a word on the command line is not KEY=VALUE
  invalid_setting: a setting has the wrong type or is out of range
  invalid_usage: the command line does not parse
  invalid_yaml: a config or a value is not valid YAML
  kernel_too_large: a kernel in `net.convolutions` is larger than its input
  missing_algorithm: no algorithm is named
  missing_env: no env is named
  missing_extra: a library is not installed. The message names the extra
  no_episodes: an evaluation has no episodes to play
  not_settable: that setting cannot be changed by `Agent.set`
  replay_too_small: the replay buffer's capacity cannot hold a sample for each env
  setting_conflict: two settings contradict each other
  setting_does_not_apply: a setting belongs to another algorithm or command
  too_many_values: the settings hold too many keys and values
  unknown_algorithm: there is no algorithm of that name
  unknown_opponent: there is no such opponent
  unknown_setting: there is no setting of that name
  unsupported_zoo_setting: an RL Zoo file has something with no faithful equivalent
  variable_not_set: an environment variable that `env_args` reads is not set
Envs:
  constant_changed: a part of the observation that no network can read, such as text, has changed
  eval_env_mismatch: the evaluation's env has other spaces than the policy's
  jax_env_call: a JAX env takes no `call_envs`
  unknown_method: the env has no method of the name given to `call_envs`
  state_not_plain: the `state_dict` of an env or a callback holds more than plain data and arrays
  autoreset_mode: a vector env does not say how it resets, or resets otherwise than it says
  empty_mask: an action mask has no legal action
  endless_game: a game goes on without giving the learner a turn
  env_build_failed: the env's constructor raised
  env_trace_failed: a JAX env raised while it was traced
  invalid_agents: a multi-agent env's list of agents, or its choice of the next one, is inconsistent
  invalid_env: the object does not follow an env API that snugrl reads
  invalid_env_args: the env cannot take these `env_args`
  invalid_env_output: the env's `reset` or `step` returned something of the wrong form
  invalid_mask: an action mask has the wrong form
  invalid_observation: an observation given to a policy has the wrong form
  invalid_reward: a reward or payoff has the wrong form
  jax_env_in_workers: a JAX env was given workers
  live_env: a live env instance was given where a name or a function is needed
  missing_mask: an action mask is needed and is absent
  missing_observation: an agent that can act got no observation
  not_playable: a game given to `play` has actions that are not `Discrete`
  nothing_to_record: a video was asked of an env with no frames
  nothing_to_show: an env given to `play` has no text rendering, and no window or no screen for it
  missing_final_obs: a vector env reset a truncated episode, and did not give its last observation
  observation_mismatch: the env's observation does not fit its declared space
  render_failed: the env raised while rendering
  shared_env: two copies of the env are one object
  shared_env_state: copies of the env change each other's results
  space_too_large: a space lies too far from 0 for its values to be told apart
  stale_rewards: a PettingZoo game's `rewards` disagree with its `last()`
  unknown_env: no library has an env of that name
  unsupported_space: a space is empty, or has no fixed shape
  vector_env_given: a vector env lacks Gymnasium's API, as Stable-Baselines3's do
  vector_env_in_workers: a vector env was asked to step in workers or on a cluster
  vector_env_size: a vector env has another number of envs than was asked for
Datasets and goals:
  dataset_changed: the dataset is not the one that the run began with
  dataset_mismatch: the dataset's spaces or masks are not the env's
  dataset_not_found: there is no Minari dataset of that id or folder
  invalid_dataset: a dataset cannot be read, or one of its episodes is broken
  no_env: an offline run was asked for something that needs an env
  not_a_goal_env: "`replay.her=true` was given for an env whose goals cannot be relabelled"
  not_recordable: the run has several agents, and a dataset holds one
  unknown_observation_key: "`net.actor_keys` or `net.critic_keys` does not fit the observation"
The algorithm and the env do not match:
  invalid_policies: "`policies` leaves an agent with no policy or with two, or names policies that cannot train together"
  needs_bounded_actions: the algorithm needs finite bounds on every action
  needs_continuous_actions: the algorithm takes only continuous actions
  needs_discrete_actions: the algorithm takes only discrete actions, few enough to list
  needs_multi_agent_algorithm: the env has several agents
  needs_self_play: the env is a game, and the run is not set up for self-play
  needs_single_agent_algorithm: the env has one agent
  not_a_game: a player or an opponent was given for an env that is not a game
  rival_agents: a mixer would add up the rewards of rivals
  self_play_unsupported: the algorithm cannot train by self-play
  unshareable_spaces: one network was asked to give both discrete and continuous actions
Your code:
  file_not_found: a file that a setting or an argument names does not exist
  illegal_action: your opponent function or scripted policy chose an illegal action
  import_failed: importing your file or module raised
  invalid_callback: a `Callback` logs something that is no number, or has only one of its two methods of state
  invalid_algorithm: your algorithm does not follow the interface
  invalid_network: your encoder or mixer does not follow the interface
  invalid_reference: a name is not `file.py:name` or `package.module:name`
  module_not_found: there is no module of that name
  name_not_found: the file or module does not define that name
  not_a_class: a class is needed
  not_callable: a function or a class is needed
  not_picklable: an object cannot be sent to the trainer
  object_missing: a config names an object that only its run folder holds
  object_not_found: the run has no copy of an object that it needs. Give it again
  private_code: the run's code can be read only by its owner
  unpickling_failed: a stored object cannot be loaded
  untrusted_code: the run needs code that you have not trusted
  user_code_failed: your code raised while it was being set up
The machine:
  bad_slurm_variable: a SLURM variable cannot be read
  command_not_runnable: the command given to `watch` cannot be started
  does_not_fit: the run or the buffer needs more memory or disk than there is
  gpu_cap_ignored: JAX had started already, with another memory limit
  gpu_driver_failed: the CUDA driver does not answer
  gpu_memory_taken: too little of the GPU's memory is free
  gpu_not_visible: a process does not see the GPU that it was granted
  gpu_unavailable: there is no such GPU
  gpu_variable_changed: the variable that selects a process's GPU was changed
  jax_cpu_only: there is a GPU, and JAX has no CUDA plugin for it
  jax_failed_to_start: JAX could not start on the device
  more_gpus_than_seeds: more GPUs are named than there are seeds to train
  unknown_machine: the `machine` of a plan is neither a GPU's name nor a file from `doctor --json`
  wrong_device: JAX had started already, on another device or on too few
Clusters:
  cluster_busy: Ray did not start a worker in time
  cluster_too_small: the nodes do not have the cores, memory or GPUs that are asked for
  cluster_unreachable: there is no Ray cluster at that address
  folder_not_shared: a node does not mount the folder of a sweep or a study
  node_unresponsive: a node did not run a small task
  node_version_mismatch: a node has another snugrl or none, or for a learner another JAX
  ray_already_connected: this process has joined a Ray cluster already
Run folders and resuming:
  weights_do_not_fit: the run that `init_from` names has other networks
  checkpoint_mismatch: a checkpoint's arrays do not fit the settings
  damaged_checkpoint: a checkpoint is damaged, and no other can be used
  damaged_record: one of the run's JSON files is damaged
  damaged_shard: a saved shard of the replay buffer is damaged
  experiment_changed: the run's code or settings were edited
  fixed_setting: that setting may not change on resume, or on a branch
  folder_locked: another process is training in the folder
  folder_not_empty: the folder exists, and holds other files
  folder_taken: the folder holds another run, sweep, study or buffer
  folder_unwritable: the folder cannot be made or written
  link_in_folder: the run folder has a symbolic link in place of a file or subfolder
  needs_branch: continuing from an earlier step needs `--out`
  newer_format: a later release wrote the folder
  no_checkpoint: the run has no checkpoint yet
  no_such_checkpoint: the run has no checkpoint at that step
  no_such_metric: the run has no metric of that name
  no_such_policy: the run has no policy of that name, or has several and none was named
  no_such_seed: the run has no such seed
  not_a_run: the folder is not a run
  restart_failed: the run could not be restarted after a fault
  schedule_ended: extending the run would train at a learning rate of 0
  spaces_changed: the env's spaces have changed since the run was trained
  steps_passed: the run is already past the `steps` given
  write_failed: a file could not be written
Sweeps and studies:
  invalid_space: a search space cannot be read, or cannot be searched
  missing_score: a trial has logged no value of the metric
  no_trials: the folder has no result of a sweep or a study yet
  no_winner: every trial or every finalist has failed
  study_unusable: study.db cannot be read or written
  grid_too_large: the grid has too many runs
  invalid_grid: a `--vary` is missing or malformed
  sweep_unfinished: some of the sweep's runs did not finish
Agents, policies and export:
  agent_busy: a callback or another thread tried to change an agent during a call
  agent_closed: the agent is closed, or has failed
  bad_state: a state assigned to an agent has another structure or shape, or is not finite
  bad_steps: the argument of `learn` is not a count
  export_mismatch: the ONNX model does not act as the policy does
  not_in_policy: the policy's algorithm has no such value or log-probability
  invalid_action: the action given to `log_prob` is not in the action space
  no_probabilities: the algorithm gives no action probabilities
  not_exportable: the policy has no ONNX form
  not_for_agent: the setting needs `train`, as several seeds and supervision do
  unknown_agent: the policy has no agent or player of that name
Buffer:
  dtype_mismatch: a value does not fit the dtype of the first step
  invalid_data: a value cannot be stored as an array
  not_a_buffer: the path holds no saved buffer
  not_prioritized: priorities were given to a uniform buffer
  shape_mismatch: a value has another shape than in the first step
  structure_mismatch: a step has other keys than the first one
  too_few_steps: the buffer does not yet hold enough steps to sample
  unknown_dtype: a saved buffer has a dtype that NumPy does not know here
Other:
  failed: a `RunError` with no more specific code
  internal_error: snugrl itself raised. `--debug` shows where
  interrupted: a signal stopped the command
  invalid_input: an `InputError` with no more specific code
  refused: a `RefusedError` with no more specific code
