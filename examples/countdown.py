"""Evaluate a countdown clock on a vehicle feed: `python examples/countdown.py [DIR]`. The default feed is simulated.

DIR contains two hours of the MBTA's vehicle_positions.parquet, and its signs' agency_predictions.parquet.
"""

import sys

import duckdb
import pyarrow as pa

import tinymesh
from tinymesh import countdown_queries, countdown_scores, read_positions

if directory := (sys.argv[1] if len(sys.argv) > 1 else None):
    feed = duckdb.read_parquet(f"{directory}/vehicle_positions.parquet")
else:
    feed = duckdb.from_arrow(pa.table(tinymesh.simulate_feed()))
    print("SIMULATED DATA: these figures say nothing of real accuracy.")
log = read_positions(feed)
test_from = round(log.events.time.max() / 3600 - 1) * 3600
history = read_positions(feed.filter(f"feed_time < {test_from}"))
model = tinymesh.fit(tinymesh.next_arrival(history), quantiles=(0.1, 0.2, 0.3, 0.4, 0.5, 0.9), all_data=True)

# The benchmark tolerates early forecasts more than late ones, so select a low quantile on the first hour.
queries = countdown_queries(history, test_from - 2400)
forecasts = model.predict(history, queries).table()
best = max(("q10", "q20", "q30", "q40", "q50"), key=lambda name: countdown_scores(queries["truth"], forecasts[name])[1])

queries = countdown_queries(log, test_from)
if directory:
    signs = duckdb.read_parquet(f"{directory}/agency_predictions.parquet").filter(f"under_way AND asked >= {test_from}")
    queries = signs.select("asked cutoff, trip, stop, arrived - asked truth, predicted - asked sign").fetchnumpy()
baselines = {"the MBTA's signs": queries["sign"]} if directory else {}
forecasts = model.predict(log, queries).table()
print(f"{len(queries['truth']):,} predictions in the second hour, after training on the first:")
for name, wait in {"tinymesh's median": forecasts["q50"], f"tinymesh's {best}": forecasts[best], **baselines}.items():
    print("{:18} MAE {:5.1f} s, benchmark {:.1%}".format(name, *countdown_scores(queries["truth"], wait)))
print(model.stream(history).board(queries["stop"][-1]))
