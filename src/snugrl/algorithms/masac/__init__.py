"""MASAC: soft actor-critic for teams, with centralised critics as in MADDPG (Lowe et al. 2017)."""
