name: Sod's shock tube
description: A gas at rest behind a diaphragm, which bursts into a rarefaction, a contact and a shock.
domain: {x: [0, 1], t: [0, 0.2]}
fields: [rho, m, E]
define:
  p: 0.4*(E - m^2/(2*rho))
equations:
  - rho_t + m_x = 0
  - m_t + diff(m^2/rho + p, x) = 0
  - E_t + diff((E + p)*m/rho, x) = 0
conditions:
  - rho(x, 0) = if(x < 0.5, 1, 0.125)
  - m(x, 0) = 0
  - E(x, 0) = if(x < 0.5, 1, 0.1)/0.4
  - m = 0 on boundary
