"""Run the MBTA study, which tests whether memory improves subway headway forecasts.

python examples/mbta_memory.py            the built-in simulated subway; needs no network
python examples/mbta_memory.py DATA       every real service date in a data directory
"""

import sys

import tinymesh

# Departures are the events, and lanes the nodes. One second after each departure, a query
# requests the time until the lane's next departure.
task = tinymesh.mbta(sys.argv[1] if len(sys.argv) > 1 else None)
print(f"{task.title}: {len(task.events):,} departures at {len(task.events.names.nodes)} lanes", flush=True)

# Compare the baselines, the one-hop topology model, node memory and actor memory, each with its
# controls and three seeds. The model is selected on validation, and the test split is not scored.
result = tinymesh.study(task, under="results")

print(f"The report is {result.folder}/report.html\n")
print(result)
