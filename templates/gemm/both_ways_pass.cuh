// The shared pass over tokens that are cast both ways. Only the math warps have the registers for it, so they cast
// every block before their first tile. They borrow the stages, which no loader fills until every block is published.
#pragma once
#include "cast/both_ways.cuh"
#include "gemm/shared_pass.cuh"

template <class G, class Consumers> DEVICE void cast_blocks_both_ways(Context<G> context, Consumers consumers) {
    using Cast = BothWays<typename G::Tokens, true>;
    struct Borrowed {
        BlockExchange exchange[Cast::RESULTS];
        typename Cast::Requested requested;
    };
    constexpr int STAGE_BYTES = sizeof(context.shared.weights) + sizeof(context.shared.tokens);
    constexpr bool REQUESTS = Cast::CAN_REQUEST && sizeof(Borrowed) <= STAGE_BYTES;
    static_assert(sizeof(Borrowed::exchange) <= STAGE_BYTES);
    static_assert(Consumers::WARPS == BOTH_WAYS_WARPS && !G::HAS_ROW_FACTOR);

    const SharedPass<G, typename G::Tokens> pass = {context};
    const auto& args = context.args;
    Borrowed& borrowed = *(Borrowed*)&context.shared;
    const Matrix& copy = args.training.transposed_copy;
    const bool sums_columns = args.training.sums_columns;
    Cast cast = {args.tokens.matrix, copy, args.operands, sums_columns, borrowed.exchange, consumers.warp};
    auto block_of = [&](int ticket) {
        const Raster::Position position = pass.order().locate(ticket, Cast::BLOCKS_ACROSS);
        return Coord{int(position.row * BLOCK), int(position.column)};
    };
    auto request = [&](int ticket) {
        if constexpr (REQUESTS) {
            if (ticket < pass.units()) cast.request(block_of(ticket), borrowed.requested);
        }
    };
    int& drawn = context.shared.token_ticket;
    const bool draws = consumers.thread() == Consumers::THREADS - 32;  // the first warps have more to store

    if (draws) drawn = pass.draw(1);
    consumers.sync();
    int ticket = uniform(drawn), count = 0;
    int draw = draws ? pass.draw(1) : 0;
    request(ticket);
    consumers.sync();  // all have read the ticket
    NO_UNROLL for (; ticket < pass.units(); ++count) {
        const Coord block = block_of(ticket);
        if constexpr (REQUESTS) cast.receive(borrowed.requested);
        else cast.load(block);
        if (draws) drawn = draw;
        consumers.sync();  // and all have read their inputs, and the last block's exchange
        ticket = uniform(drawn);
        if (draws && ticket < pass.units()) draw = pass.draw(1);
        request(ticket);
        cast.share(block);
        consumers.sync();
        cast.store(block);
    }
    Pipeline<G>::consumer_finish_loads();  // the accesses to the stages, before TMA's
    consumers.sync();                      // and every thread's stores, before one publishes them
    if (draws && count > 0) increment_release(pass.counter(0, 0), count);
}
