/* The MPI side of ../ring.rs. */
#include <mpi.h>

enum { EXCHANGES = 300 };

int main(int argc, char **argv) {
    int rank, ranks, out[EXCHANGES], in[EXCHANGES];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    for (int len = 0; len < EXCHANGES; len++) {
        for (int i = 0; i < len; i++) out[i] = rank;
        MPI_Sendrecv(out, len, MPI_INT, next, 0, in, len, MPI_INT, previous, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        for (int i = 0; i < len; i++)
            if (in[i] != previous) MPI_Abort(MPI_COMM_WORLD, 1);
    }
    return MPI_Finalize();
}
