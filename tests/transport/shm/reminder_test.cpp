#include "transport/shm/reminder.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace sennit::transport::shm {
namespace {

TEST(Reminder, PagesWellWithinAMillisecondOfSilenceAndThenLessOften) {
  Reminder reminder;
  reminder.set(true);
  const auto pages_in = [&](int first, int last) {
    std::vector<int> times;
    for (int time = first; time < last; time += 10) {
      if (reminder.due(os::Time(std::chrono::microseconds(time)))) times.push_back(time);
    }
    return times;
  };
  EXPECT_EQ(pages_in(0, 1000), (std::vector{100, 300, 700}));
  reminder.note_answer();
  EXPECT_EQ(pages_in(1000, 1200), std::vector{1100});
}

}  // namespace
}  // namespace sennit::transport::shm
