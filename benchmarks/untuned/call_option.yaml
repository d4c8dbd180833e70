description: Black-Scholes for a European call, backwards from its payoff.
domain: {S: [0, 400], t: [0, 0.75]}
fields: V
parameters: {K: 95, rate: 0.04, vol: 0.25}
define:
  tau: 0.75 - t
  d1: (log(S/K) + (rate + vol^2/2)*tau)/(vol*sqrt(tau))
equations: V_t + vol^2/2*S^2*V_SS + rate*S*V_S = rate*V
conditions:
  - V(S, 0.75) = max(S - K, 0)
  - V(0, t) = 0
  - V_S(400, t) = 1
exact: {V: S*erfc(-d1/sqrt(2))/2 - K*exp(-rate*tau)*erfc((vol*sqrt(tau) - d1)/sqrt(2))/2}
