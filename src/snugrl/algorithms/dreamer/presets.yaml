# The small model of Hafner et al. 2023, which wants a GPU.
defaults:
  steps: 500k
  envs: 4
  net: {hidden: [512, 512]}
  replay: {capacity: 1M}
  algo: {lr: 1e-4, gamma: 0.997, max_grad_norm: 1000, batch_size: 16, updates_per_step: 0.03125}
rules:
  - why: a model small enough for a CPU, on normalised observations and rewards, whose rates anneal
    settings:
      steps: 50k
      net: {hidden: [64, 64]}
      replay: {capacity: 100k}
      algo: {lr: 1e-3, actor_lr: 6e-4, critic_lr: 1e-3, lr_decay_to: 0.1, gamma: 0.99, sequence_length: 16,
             memory_size: 64, latents: 8, classes: 8, channels: 8, bins: 63, updates_per_step: 0.125,
             normalize_obs: true, normalize_reward: true, obs_weight: 10}
presets:
  - envs: ["ALE/*"]
    why: the frames of Hafner et al. 2023, whose memory takes the place of a stack
    settings:
      steps: 10M
      env_args: {stack_num: 1, img_height: 64, img_width: 64}
assumes:
  algo.critic_lr: [algo.actor_lr]  # It follows an actor_lr that is given.
search:
  algo:
    lr: log(5e-5,3e-3)
    actor_lr: log(1e-5,1e-3)
    gamma: [0.98, 0.99, 0.997]
    entropy_coef: log(3e-5,3e-3)
