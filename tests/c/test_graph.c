/* The text form and the verifier. */
#include "check.h"
#include "graph/graph.h"

static const char every_kind[] =
    HEADER "%0 = input f32[6b] align=4\n"
           "%1 = view f32[1b,6] %0 strides=[6,-1] offset=5 @0\n"
           "%2 = constant f32[] value=-0\n"
           "%3 = constant f32[] value=0\n"
           "%4 = constant i64[] value=-9223372036854775808\n"
           "%5 = size i64[] value=2b-1\n"
           "%6 = seed opaque[]\n"
           "%7 = normal f32[1b,2] %6 width=1 threads=8\n"
           "%8 = normal f32[1b,2] %6 width=1 threads=8\n"
           "%9 = insert f32[1b,6] %1 %7 starts=[0,3]\n"
           "%10 = logsumexp f32[6] %9 axes=[0]\n"
           "%11 = external opaque[] %10 %8\n"
           "%12 = result f32[2] %11\n"
           "%13 = write f32[2] %0 %12 strides=[2] offset=6b-3\n"
           "%14 = constant f64[] value=0.10000000000000001\n"
           "%15 = input f16[1b,4,9] align=16\n"
           "%16 = input f16[4,3,2] align=16\n"
           "%17 = convolution f32[1b,6,18] %15 %16 window=[1,1,2] strides=[1,1,2] padding=[0,0,0] "
           "dilation=[1,1,1] groups=2 transposed channels_last library_tf32\n"
           "%18 = copy f32[1b,6,18] %17\n"
           "%19 = max_pool f32[1b,6,7] %18 window=[1,1,3] strides=[1,1,3] padding=[0,0,1] "
           "dilation=[1,1,1]\n"
           "%20 = view f16[1b,9,4] %15 strides=[36,1,9] offset=0\n"
           "%21 = view f16[1b,4,4] %16 strides=[0,0,1] offset=0\n"
           "%22 = matmul f32[1b,4,4] %15 %20 %21\n"
           "%23 = iota i64[1b,2cc-2c,1d+1c+1]\n"
           "output %10\n";

static void prints_as(const char *text, const char *expected) {
    fw_graph *graph = parsed(text);
    fw_text printed = fw_text_new(graph->arena);
    fw_graph_write(graph, &printed);
    CHECK(strcmp(printed.bytes, expected) == 0);
    fw_graph_destroy(graph);
}

static void refuses(const char *text, const char *complaint) {
    fw_graph *graph;
    CHECK(fw_graph_parse(text, strlen(text), &graph) == FW_INVALID);
    CHECK(!graph && strstr(fw_last_error(), complaint));
}

#define VECTOR HEADER "%0 = input f32[4] align=4\n"

static void faults_are_named(void) {
    refuses("", "expected 'fusewright-graph'");
    refuses("fusewright-graph 3\n", "newer");
    refuses(VECTOR "%1 = frobnicate f32[4] %0", "line 3: unknown op");
    refuses(VECTOR "%1 = neg f32[4] %1", "not defined yet");
    refuses(VECTOR "%1 = add f32[4] %0", "add: wrong number of operands");
    refuses(VECTOR "%1 = neg f32[5] %0", "result's shape");
    refuses(VECTOR "%1 = neg f64[4] %0", "wrong result dtype");
    refuses(VECTOR "%1 = xor f32[4] %0 %0", "not defined for this dtype");
    refuses(VECTOR "%1 = view f32[3] %0 strides=[2] offset=0", "reaches past");
    refuses(VECTOR "%1 = view f32[2] %0 strides=[-1] offset=0", "reaches before");
    refuses(VECTOR "%1 = insert f32[4] %0 %0 starts=[1]", "ends past");
    refuses(VECTOR "%1 = sum f32[] %0 axes=[1]", "out of range");
    refuses(VECTOR "%1 = sum_pool f32[2] %0 window=[2] strides=[0] padding=[0] dilation=[1]",
            "positive");
    refuses(HEADER "%0 = input f32[1,2,4] align=4\n%1 = input f32[3,1,1] align=4\n"
                   "%2 = convolution f32[1,3,4] %0 %1 window=[1,1,1] strides=[1,1,1] "
                   "padding=[0,0,0] dilation=[1,1,1] groups=1",
            "channels do not match");
    refuses(VECTOR "%1 = choice f32[4] %0 %0", "unknown op");
    refuses(VECTOR "%1 = matmul f32[4] %0", "two factors");
    refuses(HEADER "%0 = iota i64[1,1,1,1,1,1,1,1,1]", "rank exceeds 8");
    refuses(HEADER "%0 = iota i64[1bbbbbbbb]", "power exceeds 7");
    refuses(HEADER "%0 = iota i64[4294967296,4294967296]", "2^48");
}

static void views_bound_the_batch_size(void) {
    fw_graph *graph =
        parsed(HEADER "%0 = iota i64[2b]\n%1 = view i64[] %0 strides=[] offset=6\n"
                      "%2 = iota i64[9]\n%3 = view i64[1b] %2 strides=[1] offset=0\n");
    CHECK(graph->ranges.low.of[0] == 4 && graph->ranges.high.of[0] == 9);
    fw_graph_destroy(graph);
}

static void damaged_text_is_refused_or_round_trips(void) {
    const char alphabet[] = "0123456789b-%[],= \n";
    int accepted = 0;
    for (int trial = 0; trial < 20000; trial++) {
        char text[sizeof every_kind];
        memcpy(text, every_kind, sizeof text);
        text[random_below(sizeof text - 1)] = alphabet[random_below(sizeof alphabet - 1)];
        size_t length = trial % 2 ? sizeof text - 1 : (size_t)random_below(sizeof text);
        fw_graph *graph;
        if (fw_graph_parse(text, length, &graph) != FW_OK)
            continue;
        fw_text printed = fw_text_new(graph->arena);
        fw_graph_write(graph, &printed);
        prints_as(printed.bytes, printed.bytes);
        fw_graph_destroy(graph);
        accepted++;
    }
    CHECK(accepted > 100 && accepted < 10000);
}

int main(void) {
    prints_as(every_kind, every_kind);
    prints_as(VECTOR "%1 = exp f32[4] %0\r\n\n%2 = exp f32[4] %0 # again\noutput %2",
              VECTOR "%1 = exp f32[4] %0\noutput %1\n");
    faults_are_named();
    views_bound_the_batch_size();
    damaged_text_is_refused_or_round_trips();
    return 0;
}
