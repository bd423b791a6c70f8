"""The scenarios, in the order in which they run."""

from sturdyloader_stress.scenarios import device, faults, hosts, lasting, memory, pools, throughput
from sturdyloader_stress.scenarios.stage import Scenario

SCENARIOS: dict[str, Scenario] = {
    scenario.name: scenario
    for module in (throughput, faults, pools, hosts, device, memory, lasting)
    for scenario in vars(module).values()
    if isinstance(scenario, Scenario)
}

# It comes last, because it makes each rank wait for the others.
SCENARIOS["distributed-kills"] = SCENARIOS.pop("distributed-kills")
