// How the blocks that are launched walk the logical grid.

def Tile_WorkerIdOp : Tile_IdOp<"worker_id",
    "In a persistent kernel, the index of this block or cluster among those launched">;
def Tile_WorkerCountOp : Tile_IdOp<"worker_count",
    "In a persistent kernel, how many blocks or clusters were launched">;
