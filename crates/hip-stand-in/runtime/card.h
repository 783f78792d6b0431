// The card that a copy of the libraries plays, from the file beside it.
#pragma once
#include <dlfcn.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#define API extern "C" __attribute__((visibility("default")))

struct Card {
  std::string target, hangs_in, skips;
  bool integrated, logs;
  int compute_units;
  uint64_t memory, grants;
  std::filesystem::path folder;
  std::string built;  // the folder of the sources and of compiled kernels

  int wave() const { return target.rfind("gfx9", 0) == 0 ? 64 : 32; }
};

inline const Card& card() {
  static const Card& card = *[] {
    Dl_info self;
    dladdr((void*)&::card, &self);
    Card* card = new Card();
    card->folder = std::filesystem::path(self.dli_fname).parent_path();
    std::ifstream file(card->folder / "card");
    file >> std::boolalpha >> card->target >> card->integrated >> card->compute_units >> card->memory >> card->grants;
    std::getline(file >> card->hangs_in >> card->skips >> card->logs >> std::ws, card->built);
    return card;
  }();
  return card;
}

// A code object is this, and then a shared library.
struct CodeHeader {
  char target[32];
  uint64_t bytes;
};
