from mnist_store.commands import main

if __name__ == "__main__":
    main("uploads")
