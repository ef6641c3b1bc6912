// Slots that pass between those who fill them and those who use them.

def Tile_ReleaseOp : Tile_Op<"release"> {
  let summary = "Gives back the oldest slot of a ring that is still held";
  let arguments = (ins Arg<Tile_Shared, "", [MemWrite]>:$ring);
  let assemblyFormat = "$ring attr-dict `:` qualified(type($ring))";
}
