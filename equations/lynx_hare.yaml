name: Lynx and hare
description: >-
  The Hudson's Bay Company's pelt counts for 1900 to 1920, in thousands.
domain: {t: [0, 20]}
fields: [hare, lynx]
unknowns:
  alpha: {guess: 1, range: [0.05, 3]}
  beta: {guess: 0.05, range: [0.001, 0.3]}
  gamma: {guess: 1, range: [0.05, 3]}
  delta: {guess: 0.05, range: [0.001, 0.3]}
  hare0: {guess: 30, range: [1, 100]}
  lynx0: {guess: 4, range: [1, 100]}
data: lynx_hare.csv
equations:
  - hare' = (alpha - beta*lynx)*hare
  - lynx' = (delta*hare - gamma)*lynx
conditions:
  - hare(0) = hare0
  - lynx(0) = lynx0
