name: Mackey-Glass equation
description: Blood cells whose production answers their number 17 days earlier. At this delay it is chaotic.
domain: {t: [0, 300]}
fields: u
parameters: {beta: 0.2, gamma: 0.1, tau: 17}
equations: u' = beta*u(t - tau)/(1 + u(t - tau)^10) - gamma*u
conditions: u = 1.2 where t <= 0
