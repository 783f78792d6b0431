// Reads the step's token ids. `chosen_tokens` holds those that earlier steps chose.

fn token_of(row_index: u32) -> u32 {
  var token = row_at(row_index).token;
  if token >= CHOSEN_FLAG { token = chosen_tokens[token - CHOSEN_FLAG]; }
  // If that step could choose no token, any row of the table will do.
  if token == NONE { token = 0u; }
  return token;
}
