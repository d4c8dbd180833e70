name: Repeated doses
description: >-
  A tablet every 12 hours, from t = 0 on. The drug passes from the gut into the blood, and is cleared from there.
domain: {t: [0, 72]}
fields: [gut, blood]
parameters: {dose: 100, interval: 12, absorption: 1.1, clearance: 0.15, volume: 30}
equations:
  - gut' = dose*delta(mod(t, interval)) - absorption*gut
  - blood' = absorption*gut/volume - clearance*blood
conditions:
  - gut(0) = 0
  - blood(0) = 0
