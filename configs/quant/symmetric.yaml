defaults:
  - default
  - _self_

scheme: symmetric
block: null
