_target_: amnn.multipliers.exact
numbers:
  - {levels: [0, 1, 2, 3, 4, 6, 8, 12], learned: true}
  - {levels: [-3, -1, 1, 3], learned: true}
