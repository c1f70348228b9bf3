// What Python says once, when it binds a kernel: the tensors that it will pass, and the options.
// Both go by name, so that no order is shared between the two languages.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <map>
#include <sstream>
#include <string>
#include <vector>

#include "binding/operand.h"

namespace normfuse {

// Where a tensor stands among a call's arguments, if it has a place.
struct Slot {
  const char* name = "";
  int index = -1;

  explicit operator bool() const { return index >= 0; }
  Operand of(ffi::PackedArgs args) const {
    return index >= 0 ? Operand(args[index], name) : Operand(name);
  }
};

class Declaration {
 public:
  // The tensors' names with commas between, and "-" for a place that is always None. Then a name
  // and a value for each option.
  explicit Declaration(ffi::PackedArgs args) {
    require(args.size() % 2 == 1, "each option", "have a name and a value");
    std::istringstream list(args[0].cast<std::string>());
    for (std::string name; std::getline(list, name, ',');) names_.push_back(name);
    for (int i = 1; i < args.size(); i += 2) options_[args[i].cast<std::string>()] = args[i + 1];
  }

  Slot slot(const char* name) {
    const auto found = std::find(names_.begin(), names_.end(), name);
    if (found == names_.end()) return {name};
    *found = "-";
    return {name, int(found - names_.begin())};
  }

  Slot required(const char* name) {
    const Slot found = slot(name);
    require(bool(found), name, "be among the tensors");
    return found;
  }

  // The number of a call's arguments, once every tensor has been given a slot.
  int arguments() const {
    for (const std::string& name : names_) require(name == "-", name.c_str(), "have a use here");
    return int(names_.size());
  }

  template <class T>
  T option(const char* name, T absent) const {
    const auto found = options_.find(name);
    return found == options_.end() ? absent : found->second.cast<T>();
  }

  // An option that is one of these words. The first is the default.
  template <class T>
  T choice(const char* name, std::initializer_list<std::pair<const char*, T>> choices) const {
    const std::string given = option<std::string>(name, choices.begin()->first);
    for (const auto& [word, value] : choices) {
      if (given == word) return value;
    }
    require(false, name, "be a known one");
    return {};
  }

 private:
  std::vector<std::string> names_;
  std::map<std::string, ffi::Any> options_;
};

}  // namespace normfuse
