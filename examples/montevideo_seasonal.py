"""Run the Montevideo study, which compares learned models with each bus stop's weekly profile.

    python examples/montevideo_seasonal.py [DATA]

The data file is downloaded if it is not in the data directory.
"""

import sys

import tinymesh

# Each hour is one group of 675 events, and each query requests a stop's inflow in the next hour.
task = tinymesh.montevideo(sys.argv[1] if len(sys.argv) > 1 else None)

# Compare delayed edges and GRU memory with five seasonal baselines.
result = tinymesh.study(task, under="results")

print(f"The report is {result.folder}/report.html\n")
print(result)
