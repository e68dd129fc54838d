// The sum over the ranks of one machine, through memory that they share.

#define SUMMED_AT_ONCE 32768

// A rank writes its two buffers in turn. It cannot get two rounds ahead of another, so none is written while read.
typedef struct {
    _Alignas(128) _Atomic count rounds;
    _Alignas(128) float buffers[2][SUMMED_AT_ONCE];
} Mailbox;

EXPORTED const count VARIANT(mailbox_bytes) = sizeof(Mailbox);

typedef struct {
    Array result, partial;  // the result is float32
    count length;
    Array mailboxes;  // zeros at first
    count rank, ranks;
} AllReduce;

KERNEL(all_reduce, AllReduce) {
    Mailbox *boxes = (Mailbox *)a->mailboxes.data, *own = &boxes[a->rank];
    for (count first = 0; first < a->length; first += SUMMED_AT_ONCE) {
        const count round = own->rounds + 1, length = MIN(a->length - first, SUMMED_AT_ONCE);
        float *result = (float *)element(a->result, first);
        read_floats(own->buffers[round % 2], a->partial, first, length);
        own->rounds = round;
        // In the same order on every rank, so that all get the same bits.
        for (count rank = 0; rank < a->ranks; rank++) {
            wait_until(&boxes[rank].rounds, round);
            const float *theirs = boxes[rank].buffers[round % 2];
            for (count i = 0; i < length; i++)
                result[i] = rank ? result[i] + theirs[i] : theirs[i];
        }
    }
}
