// The card that a copy of the libraries plays, from the file beside it.
#pragma once
#include <dlfcn.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>

#define API extern "C" __attribute__((visibility("default")))

// `Card` of lib.rs, which describes the fields and writes the file.
struct Card {
    std::string target;
    bool integrated;
    int compute_units;
    uint64_t memory;
    uint64_t grants;
    // Kernels' names, or "-" for none.
    std::string hangs_in;
    std::string skips;
    bool logs;
    // The folder of the sources and of compiled kernels.
    std::string built;
    // The folder of this copy of the libraries.
    std::filesystem::path folder;

    int wave_size() const {
        return target.rfind("gfx9", 0) == 0 ? 64 : 32;
    }
    bool ever_hangs() const {
        return hangs_in != "-";
    }
};

inline Card read_card() {
    Dl_info own_library;
    dladdr((void*)&read_card, &own_library);
    Card card = {};
    card.folder = std::filesystem::path(own_library.dli_fname).parent_path();
    std::ifstream file(card.folder / "card");
    file >> std::boolalpha >> card.target >> card.integrated >> card.compute_units;
    file >> card.memory >> card.grants >> card.hangs_in >> card.skips >> card.logs;
    std::getline(file >> std::ws, card.built);
    return card;
}

inline const Card& card() {
    // It is never destroyed, because another thread may still be running a kernel as the process exits.
    static const Card* card = new Card(read_card());
    return *card;
}

// A code object is this, and then a shared library.
struct CodeHeader {
    char target[32];
    uint64_t bytes;
};
