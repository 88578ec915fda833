# The thesis's VAE agent: schedule joint for the first 10% of the run.
#   python ppo_vae.py --config configs/thesis_vae_joint_10.yaml --env-id HealthGathering
exp_name: thesis_vae_joint_10
total_timesteps: 10000000
vae_schedule: joint
vae_end: 0.1
extra_head_layer: false
rebuilt_frames: 4
beta: 1.0
vae_learning_rate: 1.0e-3
vae_buffer_size: 100000
vae_learning_starts: 100000
vae_sample_ratio: 4.0
vae_epochs: 6
vae_minibatch_size: 2048
activation: selu
encoder: small
layer_norm: true
center_pixels: false
num_envs: 200
num_steps: 50
num_minibatches: 10
update_epochs: 8
optimizer: adam
learning_rate: 3.0e-4
gamma: 0.99
gae_lambda: 0.95
value_lambda: 0.95
critic_span: 0
rewards: raw
norm_adv: true
clip_coef: 0.1
anneal_clip: true
value_error_cap: 1.0
vf_coef: 2.0  # the thesis's 1, since our value loss is half the squared error
ent_coef: 0.01
max_grad_norm: 1.0
