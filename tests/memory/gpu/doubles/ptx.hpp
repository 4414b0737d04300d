// Interprets the little of PTX that Sennit's kernel uses, so that its arithmetic is tested with no GPU.
#pragma once

#include "board.hpp"

namespace gpu_double {

class Ptx {
 public:
  explicit Ptx(const char* text);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] unsigned threads() const { return threads_; }
  /// One block of the grid, with the kernel's one parameter.
  void run(unsigned block, std::uint64_t parameter) const;

 private:
  struct Instruction {
    std::string guard;
    std::string name;
    std::vector<std::string> operands;
  };
  struct Thread;

  /// Up to a barrier or the end. False at the end.
  bool resume(Thread& thread) const;

  std::string name_;
  unsigned threads_ = 0;
  std::vector<Instruction> code_;
  std::map<std::string, std::size_t> labels_;
};

}  // namespace gpu_double
