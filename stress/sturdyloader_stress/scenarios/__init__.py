"""The scenarios, in the order in which they run."""

from sturdyloader_stress.scenarios import faults, hosts, lasting, throughput, together
from sturdyloader_stress.scenarios.stage import Scenario

SCENARIOS: dict[str, Scenario] = {
    scenario.name: scenario
    for module in (throughput, faults, hosts, lasting, together)
    for scenario in vars(module).values()
    if isinstance(scenario, Scenario)
}
