// What the host says about a step, in the encoding of `celer-gpu-runtime`.

const BLOCK_TOKENS = 32u;
// In `Row.token`, marks the rest as an output of the step before.
const CHOSEN = 0x80000000u;

struct Row {
  token: u32,
  position: u32,
  span_position: u32,  // of its span's first row
  span_rows: u32,
  tables: u32,  // where its block tables start in `batch`
  table_len: u32,
  slot: u32,
  is_long: u32,
}

fn row_at(row: u32) -> Row {
  let i = 8u * row;
  return Row(batch[i], batch[i + 1u], batch[i + 2u], batch[i + 3u],
             batch[i + 4u], batch[i + 5u], batch[i + 6u], batch[i + 7u]);
}

// Neighbouring rows of one long span.
struct Run { first: u32, rows: u32 }

fn run_at(run: u32) -> Run { return Run(batch[args.runs + 2u * run], batch[args.runs + 2u * run + 1u]); }
