"""A live fleet on local Spark. Run as a script, it stalls in its second micro-batch, to be killed there."""

import sys
import time
from pathlib import Path

from pyspark import TaskContext
from pyspark.sql import SparkSession

from streamols import fit_paths, load
from streamols.io.engines.spark import mapped

SETTINGS = {
    "spark.master": "local[2,2]",  # two threads, and two attempts at each task
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": False,
    "spark.ui.showConsoleProgress": False,
    "spark.sql.execution.arrow.maxRecordsPerBatch": 64,
    "spark.sql.shuffle.partitions": 2,
}
SCHEMA = "row long, x double, w double, user long, city string, kind string, at timestamp, y double"


def live_paths(spark, folder, **changes):
    """The paths of the files in `folder`/in, one in each micro-batch, from the fleet that is saved there."""
    rows = spark.readStream.schema(SCHEMA).option("maxFilesPerTrigger", 1).parquet(str(folder / "in"))
    settings = {"model": load(folder / "fleet.ols"), "keep": ["row"], "shards": 6, "delay": 1}
    return fit_paths(rows, "y", **settings | changes)


def write(paths, folder):
    writer = paths.writeStream.option("checkpointLocation", str(folder / "checkpoint"))
    writer.format("parquet").trigger(availableNow=True).start(str(folder / "out")).awaitTermination()


if __name__ == "__main__":
    folder = Path(sys.argv[1])

    def stall(batches):
        """One task has by then committed its states and written its rows, and this one has only learned."""
        for batch in batches:
            yield batch
            if TaskContext.get().partitionId() == 1 and (folder / "checkpoint/commits/0").exists():
                (folder / "stalled").touch()
                time.sleep(60)

    session = SparkSession.builder.config(map=SETTINGS).getOrCreate()
    paths = live_paths(session, folder)
    write(mapped(paths, stall, paths.schema), folder)
