MODEL ?= hf:microsoft/resnet-50
ITC ?= itc
CFLAGS ?= -O2 -Wall -Wextra

classify: classify.c resnet.o
	$(CC) $(CFLAGS) $^ -pthread -lm -o $@

resnet.o:
	$(ITC) compile $(MODEL) -o $@
