# Settings for all six discrete agents. C51 selects its support automatically.
CartPole-v1:
  n_timesteps: 50000
  policy: MlpPolicy
  policy_kwargs: dict(net_arch=[128, 128])
  learning_rate: lin_2.3e-3
  buffer_size: 100000
  learning_starts: 1000
  batch_size: 64
  n_steps: 3
  train_freq: 256
  gradient_steps: 128
  target_update_interval: 256
  exploration_fraction: 0.16
  exploration_final_eps: 0.04
