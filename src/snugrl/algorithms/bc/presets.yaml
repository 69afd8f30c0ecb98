defaults:
  steps: 20k
  envs: 1
  net: {hidden: [128, 128], activation: relu}
  algo: {batch_size: 256}
rules:
  - why: normalising frees learning from the data's units, and an annealed rate lets the policy settle
    settings:
      algo: {normalize_obs: true, lr: 1e-3, lr_decay_to: 0.05}
  - when: {observation: image}
    why: convolutions are costly and need a lower rate, and images need more features
    settings:
      net: {hidden: [256]}
      algo: {lr: 3e-4, batch_size: 64}
  - when: {recurrent: true}
    why: each sequence has dozens of rows, and the recurrent cell takes the place of a layer
    settings:
      net: {hidden: [128]}
      algo: {batch_size: 16}
search:
  algo:
    lr: log(1e-4,3e-3)
    lr_decay_to: [0.05, 1]
    batch_size: [16, 64, 256]
