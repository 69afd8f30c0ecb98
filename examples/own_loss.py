"""PPO with one more loss term: a z-loss, which keeps the policy's logits from drifting."""

import jax

from snugrl.algorithms import PPO
from snugrl.extend import masked_mean


class ZLossPPO(PPO):
    class Settings(PPO.Settings):
        z_coef: float = 0.01

    def loss(self, net, normalizer, carry, rows, targets):
        loss, metrics = super().loss(net, normalizer, carry, rows, targets)
        _, policy, _ = net(normalizer, carry, rows.step)
        z_loss = masked_mean((jax.nn.logsumexp(policy.logits, -1) ** 2).sum(-1), targets.valid)
        return loss + self.settings.z_coef * z_loss, metrics | {"z_loss": z_loss}
