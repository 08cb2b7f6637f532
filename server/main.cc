#include "server/daemon.h"

int main(int argc, char** argv) { return ballast::server::Main(argc, argv); }
