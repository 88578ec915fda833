# The curriculum paper's four arms on each of its seven tasks. The first task has no curriculum arm.
seeds: 1-3
steps: 100k
paper_steps: 5M
flags: --num-threads 1
paper_flags: --config configs/paper_dqn.yaml
arms:
  untrained_{task}:
    grid: &tasks
      task: [goal, coin, water, fire, wall, portal, door]
    run: dqn_curriculum.py --exp-name untrained --tasks {task} --total-timesteps 1
  base_{task}:
    grid: *tasks
    run: dqn_curriculum.py --exp-name base --tasks {task}
  extended_{task}:
    grid: *tasks
    run: dqn_curriculum.py --exp-name extended --tasks {task}
    budgets: 2
  curriculum_coin:
    run: dqn_curriculum.py --exp-name curriculum --tasks coin
    init_from: base_goal
  curriculum_water:
    run: dqn_curriculum.py --exp-name curriculum --tasks water
    init_from: base_coin
  curriculum_fire:
    run: dqn_curriculum.py --exp-name curriculum --tasks fire
    init_from: base_water
  curriculum_wall:
    run: dqn_curriculum.py --exp-name curriculum --tasks wall
    init_from: base_fire
  curriculum_portal:
    run: dqn_curriculum.py --exp-name curriculum --tasks portal
    init_from: base_wall
  curriculum_door:
    run: dqn_curriculum.py --exp-name curriculum --tasks door
    init_from: base_portal
