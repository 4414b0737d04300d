// Everything that the provider advertises. The calls check against the same values.
#pragma once

#include "engine/request.hpp"
#include "libfabric/abi.hpp"

namespace sennit::provider::limit {

constexpr std::size_t message_size = std::size_t{1} << 47;
constexpr std::size_t inject_size = 4096;
constexpr std::size_t atomic_size = wire::max_atomic_size;
constexpr std::size_t segments = 8;
constexpr std::size_t queue_size = engine::limit::operations;
constexpr std::size_t data_size = 8;
constexpr std::size_t key_size = 8;
constexpr std::size_t error_text = 1024;
constexpr std::size_t objects = 1024;
constexpr std::size_t regions = std::size_t{1} << 24;

constexpr std::uint64_t operations = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC;
constexpr std::uint64_t message_directions = FI_SEND | FI_RECV;
constexpr std::uint64_t access_directions = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;
constexpr std::uint64_t domain_caps = FI_LOCAL_COMM | FI_REMOTE_COMM;
/// Granted whether or not they are asked for, since they change nothing for a program that ignores them.
constexpr std::uint64_t free_caps = domain_caps | FI_MULTI_RECV | FI_FENCE;
constexpr std::uint64_t transmit_caps = operations | FI_SEND | FI_READ | FI_WRITE | FI_FENCE;
constexpr std::uint64_t receive_caps = operations | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE |
                                       FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE | FI_RMA_EVENT;
constexpr std::uint64_t caps = transmit_caps | receive_caps | domain_caps;

/// Granted only where there is a GPU's driver.
constexpr std::uint64_t device_caps = FI_HMEM;

constexpr std::uint64_t transmit_flags = FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE |
                                         FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE;
constexpr std::uint64_t receive_flags = FI_COMPLETION | FI_MULTI_RECV;

/// Kept at no cost.
constexpr std::uint64_t free_orders =
    FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW;
/// Kept on request, by holding an operation back until the writes or reads before it have ended, or by
/// leaving it to the target's engine.
constexpr std::uint64_t orders = free_orders | FI_ORDER_RAS | FI_ORDER_WAS | FI_ORDER_RAR | FI_ORDER_RAW |
                                 FI_ORDER_WAR | FI_ORDER_WAW | FI_ORDER_SAR | FI_ORDER_SAW |
                                 FI_ORDER_RMA_RAR | FI_ORDER_RMA_RAW | FI_ORDER_RMA_WAR | FI_ORDER_RMA_WAW;

}  // namespace sennit::provider::limit
