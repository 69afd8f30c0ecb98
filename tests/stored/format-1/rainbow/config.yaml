env: tests.odd_envs:stacked_film
env_args:
  shape: [16, 16]
wrappers: []
env_gpu_memory: null
seed: 0
timeout: 300.0
supervise: false
algo:
  name: rainbow
  lr: 0.0003
  lr_decay_to: 1.0
  schedule_steps: 1000
  optimizer: adam
  max_grad_norm: 10.0
  gamma: 0.99
  normalize_obs: false
  normalize_reward: false
  clip_reward: 1.0
  batch_size: 8
  learning_starts: 20
  updates_per_step: 0.25
  rollout_steps: null
  n_step: 3
  double: true
  dueling: true
  target_every: 250
  epsilon_start: 0.0
  epsilon_end: 0.0
  exploration_fraction: 0.1
  atoms: 5
  v_min: -10.0
  v_max: 10.0
  noisy: true
preset: none
steps: 120
seeds: 1
seeds_per_wave: null
envs: 2
workers: 0
cluster: null
cores: null
threads: 1
device: auto
gpu_memory: null
memory: null
max_restarts: 3
checkpoint_every: null
checkpoint_keep: 1
log_every: 40
log_episodes: false
loggers: []
callbacks: []
wandb:
  project: snugrl
  entity: null
net:
  hidden: [2]
  activation: relu
  recurrent: none
  cnn: false
  convolutions: null
  shared: null
  encoder: null
eval:
  episodes: 2
  max_steps: null
  every: null
  greedy: true
replay:
  capacity: 150
  storage: compressed
  prioritized: true
  alpha: 0.5
  beta: 0.4
  skip_damaged: false
